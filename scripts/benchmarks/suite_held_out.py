"""Held-out tasks, written without reading or running any stopping policy.

Each task was checked in a plain training loop with seed 100, only for errors, learning and CPU time.
"""

import math
from functools import cache, partial

import torch
import torch.nn.functional as F
from sklearn import datasets
from suite_components import (
    configure_adam,
    configure_cosine_decay,
    configure_sgd,
    create_task,
    load_small_cifar10,
    load_small_mnist,
    standardize_table,
)
from torch import nn
from torch.optim import AdamW, lr_scheduler

from ignite_es.reference import cora
from ignite_es.reference.classifier import mlp

#: Maps a task's name to its factory and `max_epochs`.
HELD_OUT_TASKS = {}


def register_task(max_epochs):
    """Register a factory named `create_NAME` under the task name `NAME`."""

    def register_factory(factory):
        HELD_OUT_TASKS[factory.__name__.removeprefix("create_")] = factory, max_epochs
        return factory

    return register_factory


def configure_adamw(lr, **options):
    return partial(AdamW, lr=lr, fused=True, **options)


def sample_images(images, labels, sample_count):
    indices = torch.randperm(len(images))[:sample_count]
    return images[indices], labels[indices]


def build_convolution_block(in_channels, out_channels, stride=1):
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class TabularNetwork(nn.Module):
    """The first `len(cardinalities)` input columns are category indices, and the rest are numeric."""

    def __init__(self, cardinalities, numeric_count, output_count):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(cardinality, 4) for cardinality in cardinalities)
        self.layers = nn.Sequential(
            nn.Linear(4 * len(cardinalities) + numeric_count, 64),
            nn.BatchNorm1d(64),
            nn.ReLU(),
            nn.Dropout(0.2),
            mlp(64, 32, output_count),
        )

    def forward(self, x):
        embedded = [embedding(x[:, column].long()) for column, embedding in enumerate(self.embeddings)]
        return self.layers(torch.cat([*embedded, x[:, len(embedded) :]], 1))


@register_task(60)
def create_customer_churn():
    """Binary classification of rows with three categorical and eight numeric columns."""
    row_count, cardinalities = 6600, (4, 12, 50)
    categories = [torch.randint(cardinality, (row_count,)) for cardinality in cardinalities]
    effects = [torch.randn(size)[column] for size, column in zip(cardinalities, categories, strict=True)]
    numeric = torch.randn(row_count, 8)
    logits = 0.6 * sum(effects) + numeric[:, 0] - numeric[:, 1].abs() + effects[0] * numeric[:, 2] - 0.5
    data = torch.column_stack([*categories, numeric]), logits.sigmoid().bernoulli().long()
    return create_task(TabularNetwork(cardinalities, 8, 2), configure_adamw(1e-3), data, (3800, 800, 2000))


@register_task(80)
def create_house_prices_cosine():
    """Regression with a district embedding, correlated numeric columns and Student's t noise."""
    row_count, district_count = 5600, 40
    districts = torch.randint(district_count, (row_count,))
    numeric = 0.8 * torch.randn(row_count, 10) + 0.6 * torch.randn(row_count, 1)
    intercepts, slopes = torch.randn(2, district_count)[:, districts]
    prices = intercepts + (1 + 0.3 * slopes) * F.softplus(2 * numeric[:, 0]) - numeric[:, 1].tanh()
    prices += 0.4 * numeric[:, 2] * numeric[:, 3] + 0.4 * torch.distributions.StudentT(4).sample((row_count,))
    data = torch.column_stack([districts, numeric]), ((prices - prices.mean()) / prices.std())[:, None]
    return create_task(
        TabularNetwork((district_count,), 10, 1),
        configure_adamw(3e-3),
        data,
        (3000, 600, 2000),
        F.smooth_l1_loss,
        configure_cosine_decay(80),
    )


@register_task(100)
def create_breast_cancer():
    """The data set has only 569 rows, so the validation and test splits have fewer than 300."""
    data = standardize_table(*datasets.load_breast_cancer(return_X_y=True))
    model = nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Dropout(0.2), mlp(32, 16, 2))
    return create_task(model, configure_adam(1e-3), data, (341, 114, 114), batch_size=16)


@register_task(80)
def create_multi_label_tags():
    """Predict 12 binary labels from the word counts of a generated document."""
    counts, labels = datasets.make_multilabel_classification(
        5600, 150, n_classes=12, n_labels=3, length=80, random_state=0
    )
    data = torch.tensor(counts).float().log1p(), torch.tensor(labels).float()
    model = nn.Sequential(nn.Linear(150, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 12))
    loss = F.binary_cross_entropy_with_logits
    return create_task(model, configure_adam(1e-3), data, (3000, 600, 2000), loss)


@register_task(50)
def create_paper_topics():
    """Classify Cora's papers by their bag-of-words features, without the citation graph."""
    graph = cora.planetoid("Cora")
    model = nn.Sequential(nn.Linear(graph.num_features, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 7))
    optimizer_factory = configure_adam(1e-3, weight_decay=1e-4)
    return create_task(model, optimizer_factory, (graph.x, graph.y), (1700, 350, 658), batch_size=32)


class RatingPredictor(nn.Module):
    """Neural collaborative filtering on rows of (user index, item index)."""

    def __init__(self, user_count, item_count):
        super().__init__()
        self.users, self.items = nn.Embedding(user_count, 16), nn.Embedding(item_count, 16)
        self.head = nn.Sequential(nn.Dropout(0.1), mlp(48, 32, 1))
        for embedding in (self.users, self.items):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, x):
        users, items = self.users(x[:, 0]), self.items(x[:, 1])
        return self.head(torch.cat([users, items, users * items], 1))


@register_task(50)
def create_movie_ratings():
    """Integer ratings from 1 to 5, centered on 3.5, with a power-law item frequency."""
    user_count, item_count, rating_count = 300, 200, 16000
    pairs = torch.cartesian_prod(torch.arange(user_count), torch.arange(item_count))
    pairs = pairs[torch.multinomial((pairs[:, 1] + 5.0) ** -0.7, rating_count)]
    users, items = torch.randn(user_count, 5)[pairs[:, 0]], torch.randn(item_count, 5)[pairs[:, 1]]
    scores = 0.4 * (users[:, 0] + items[:, 0]) + 0.3 * (users[:, 1:] * items[:, 1:]).sum(1)
    ratings = (3.5 + scores + 0.5 * torch.randn(rating_count)).round().clamp(1, 5)
    return create_task(
        RatingPredictor(user_count, item_count),
        configure_adam(2e-3, weight_decay=1e-5),
        (pairs, ratings[:, None] - 3.5),
        (11000, 2000, 3000),
        F.mse_loss,
        batch_size=128,
    )


class ResidualBlock(nn.Module):
    def __init__(self, channel_count):
        super().__init__()
        self.layers = nn.Sequential(
            build_convolution_block(channel_count, channel_count),
            build_convolution_block(channel_count, channel_count)[:-1],
        )

    def forward(self, x):
        return F.relu(x + self.layers(x))


@register_task(40)
def create_residual_cnn_one_cycle():
    train_count, batch_size = 1920, 64
    model = nn.Sequential(
        build_convolution_block(3, 16, stride=2),
        build_convolution_block(16, 24, stride=2),
        ResidualBlock(24),
        nn.AdaptiveAvgPool2d(1),
        mlp(24, 10),
    )
    total_steps = 40 * math.ceil(train_count / batch_size)
    return create_task(
        model,
        configure_sgd(0.1, weight_decay=5e-4),
        load_small_cifar10(),
        (train_count, 400, 1500),
        create_scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=total_steps),
        batch_size=batch_size,
    )


@register_task(40)
def create_lenet_step_schedule():
    model = nn.Sequential(
        nn.Conv2d(1, 6, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 3),
        nn.ReLU(),
        nn.Dropout(0.25),
        mlp(256, 64, 10),
    )
    return create_task(
        model,
        configure_sgd(0.02, weight_decay=5e-4),
        load_small_mnist(),
        (2500, 500, 2000),
        create_scheduler=partial(lr_scheduler.StepLR, step_size=15),
    )


@register_task(50)
def create_convolutional_denoiser():
    images, _ = sample_images(*load_small_mnist(), 2800)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.ReLU(),
        nn.ConvTranspose2d(16, 1, 4, 2, 1),
    )
    data = images + 0.7 * torch.randn_like(images), images
    return create_task(model, configure_adam(1e-3), data, (1500, 300, 1000), F.mse_loss, batch_size=32)


class SmallUNet(nn.Module):
    """A U-Net with one downsampling stage that returns one logit per pixel."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU())
        self.bottleneck = nn.Sequential(
            build_convolution_block(4, 16, stride=2), nn.ConvTranspose2d(16, 4, 2, 2), nn.ReLU()
        )
        self.decoder = nn.Conv2d(8, 1, 3, padding=1)

    def forward(self, x):
        features = self.encoder(x)
        return self.decoder(torch.cat([features, self.bottleneck(features)], 1))


@register_task(40)
def create_ellipse_segmentation():
    """Segment an ellipse that is added to a 12 by 12 grayscale crop of a CIFAR-10 image."""
    image_count = 2100
    backgrounds = sample_images(*load_small_cifar10(), image_count)[0][..., 2:14, 2:14].mean(1, keepdim=True)
    coordinates = torch.cartesian_prod(torch.arange(12), torch.arange(12))
    centers, radii = 2 + 7 * torch.rand(image_count, 1, 2), 1.5 + 2.5 * torch.rand(image_count, 1, 2)
    masks = (((coordinates - centers) / radii).norm(dim=2) < 1).float().view_as(backgrounds)
    contrasts = 0.3 + 0.7 * torch.rand(image_count, 1, 1, 1)
    data = backgrounds + contrasts * masks + 0.2 * torch.randn_like(masks), masks
    loss = F.binary_cross_entropy_with_logits
    return create_task(SmallUNet(), configure_adam(2e-3), data, (1200, 300, 600), loss, batch_size=32)


@cache
def extract_pretrained_features():
    """Pretrain an encoder on 30,000 CIFAR-10 images, and return its features and the labels of the rest."""
    images, labels = load_small_cifar10()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        encoder = nn.Sequential(
            build_convolution_block(3, 16, stride=2),
            build_convolution_block(16, 32, stride=2),
            nn.MaxPool2d(2),
            nn.Flatten(),
        )
        model = nn.Sequential(encoder, nn.Linear(128, 10))
        optimizer = configure_adam(3e-3)(model.parameters())
        for indices in torch.randperm(30000).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(images[indices]), labels[indices]).backward()
            optimizer.step()
    encoder.eval()
    with torch.no_grad():
        return torch.cat([encoder(batch) for batch in images[30000:].split(1000)]), labels[30000:]


@register_task(100)
def create_linear_probe():
    data = extract_pretrained_features()
    return create_task(nn.Linear(128, 10), configure_sgd(0.01, weight_decay=1e-4), data, (4000, 800, 3000))


class TransformerClassifier(nn.Module):
    def __init__(self, vocabulary_size, sequence_length, class_count):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, 24)
        self.position_embedding = nn.Parameter(0.02 * torch.randn(sequence_length, 24))
        self.encoder = nn.TransformerEncoderLayer(24, 2, 48, dropout=0.1, batch_first=True)
        self.head = nn.Linear(24, class_count)

    def forward(self, x):
        return self.head(self.encoder(self.embedding(x) + self.position_embedding).mean(1))


@register_task(40)
def create_intent_transformer():
    """Classify token sequences from class-specific Markov chains, with linear warmup and linear decay."""
    sequence_count, sequence_length, vocabulary_size, class_count = 3000, 10, 60, 5
    labels = torch.randint(class_count, (sequence_count,))
    transition_logits = torch.randn(class_count, 1, vocabulary_size) * 0.7
    transition_logits = transition_logits + torch.randn(class_count, vocabulary_size, vocabulary_size)
    tokens = torch.randint(vocabulary_size, (sequence_count, sequence_length))
    for index in range(1, sequence_length):
        probabilities = transition_logits[labels, tokens[:, index - 1]].softmax(1)
        tokens[:, index] = torch.multinomial(probabilities, 1)[:, 0]
    return create_task(
        TransformerClassifier(vocabulary_size, sequence_length, class_count),
        configure_adamw(2e-3),
        (tokens, labels),
        (1600, 400, 1000),
        create_scheduler=partial(
            lr_scheduler.LambdaLR, lr_lambda=lambda epoch: min((epoch + 1) / 4, (40 - epoch) / 36)
        ),
    )


class LSTMForecaster(nn.Module):
    def __init__(self, forecast_length):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 32, batch_first=True), nn.Linear(32, forecast_length)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


@register_task(60)
def create_demand_forecast():
    """Predict 4 values from the last 20. Samples are independent seasonal series with AR(1) noise."""
    series_count, context_length, forecast_length = 3400, 20, 4
    time_steps = torch.arange(context_length + forecast_length) + torch.randint(84, (series_count, 1))
    noise = 0.3 * torch.randn(time_steps.shape)
    for index in range(1, noise.shape[1]):
        noise[:, index] += 0.7 * noise[:, index - 1]
    seasonality = (math.tau * time_steps / 7).sin() + 0.5 * (math.tau * time_steps / 12).sin()
    series = (0.5 + torch.rand(series_count, 1)) * seasonality + 0.5 * torch.randn(series_count, 1) + noise
    data = series[:, :context_length, None], series[:, context_length:]
    model = LSTMForecaster(forecast_length)
    return create_task(model, configure_adam(3e-3), data, (2000, 400, 1000), F.mse_loss)


@register_task(50)
def create_activity_recognition():
    """Classify three-channel sensor windows whose frequency and amplitudes depend on the class."""
    window_count, class_count = 3400, 6
    labels = torch.randint(class_count, (window_count,))
    frequencies = (0.3 + 0.12 * labels + 0.08 * torch.randn(window_count))[:, None, None]
    amplitudes = (0.5 + torch.rand(class_count, 3, 1))[labels] * (0.3 * torch.randn(window_count, 3, 1)).exp()
    signals = amplitudes * (frequencies * torch.arange(32) + math.tau * torch.rand(window_count, 3, 1)).sin()
    model = nn.Sequential(
        nn.Conv1d(3, 16, 5, stride=2),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Conv1d(16, 32, 5, stride=2),
        nn.BatchNorm1d(32),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Dropout(0.2),
        mlp(32, class_count),
    )
    data = signals + 0.6 * torch.randn_like(signals), labels
    return create_task(model, configure_adam(1e-3), data, (2000, 400, 1000))
