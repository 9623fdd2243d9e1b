"""The small tasks on which the stopping policies were developed and tuned."""

import itertools
import math
import re
import zlib
from functools import cache, partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from sklearn import datasets
from suite_components import (
    CharacterGRU,
    MatrixFactorization,
    RandomFlipAndShift,
    SequenceRegressor,
    add_label_noise,
    configure_adam,
    configure_cosine_decay,
    configure_sgd,
    configure_warmup,
    create_citation_task,
    create_cnn,
    create_task,
    load_character_windows,
    load_small_cifar10,
    load_small_mnist,
    standardize_table,
)
from torch import nn
from torch.optim import Adam, AdamW, lr_scheduler

from ignite_es.reference.classifier import mlp

#: Maps a task's name to its factory and `max_epochs`. A factory's name is the task name in recorded files.
TUNING_TASKS = {}


def register_task(max_epochs=100):
    def register(factory):
        TUNING_TASKS[factory.__name__] = factory, max_epochs
        return factory

    return register


@register_task()
def digits_adam():
    return create_task(mlp(196, 128, 64, 10), configure_adam(1e-3), load_small_mnist(), (8000, 2000, 4000))


@register_task()
def photos_batch_norm():
    return create_task(create_cnn(3, 10), configure_adam(1e-3), load_small_cifar10(), (4000, 1000, 2000))


@register_task(40)
def photos_augmented_cosine():
    model = nn.Sequential(RandomFlipAndShift(), create_cnn(3, 10))
    return create_task(
        model,
        configure_sgd(0.05, weight_decay=5e-4),
        load_small_cifar10(),
        (4000, 1000, 2000),
        create_scheduler=configure_cosine_decay(40),
    )


@register_task()
def friedman():
    data = standardize_table(*datasets.make_friedman1(7000, noise=1, random_state=0))
    return create_task(mlp(10, 64, 64, 1), configure_adam(3e-3), data, (3000, 1000, 3000), F.mse_loss)


@register_task()
def noisy_labels():
    x, y = load_small_mnist()
    return create_task(
        mlp(196, 128, 64, 10),
        configure_adam(1e-3),
        (x, add_label_noise(y, 0.3, 10)),
        (6000, 2000, 4000),
    )


@register_task()
def parity_flat_start():
    x = torch.randint(2, (12000, 24)) * 2.0 - 1
    return create_task(
        mlp(24, 64, 2),
        configure_adam(1e-3),
        (x, add_label_noise((x[:, :4].prod(1) > 0).long(), 0.2, 2)),
        (6000, 2000, 4000),
    )


@register_task(200)
def slow():
    return create_task(mlp(196, 64, 10), configure_adam(1.5e-4), load_small_mnist(), (2500, 1000, 3000))


@register_task()
def tiny_validation():
    return create_task(mlp(196, 128, 10), configure_adam(2e-3), load_small_mnist(), (3000, 100, 4000))


@register_task(300)
def cora_one_step():
    return create_citation_task("Cora", configure_adam(0.01, weight_decay=5e-4))


@register_task()
def text_warm_up():
    model = nn.Sequential(nn.Embedding(28, 12), mlp(96, 128, 28))
    return create_task(
        model,
        configure_adam(3e-3),
        load_character_windows(),
        (12000, 3000, 5000),
        create_scheduler=configure_warmup(5),
    )


@register_task(45)
def digits_step_schedule():
    step_decay = partial(lr_scheduler.MultiStepLR, milestones=[20, 35])
    return create_task(
        mlp(196, 128, 10),
        configure_sgd(0.1, weight_decay=1e-3),
        load_small_mnist(),
        (6000, 2000, 4000),
        create_scheduler=step_decay,
    )


@register_task(40)
def table_cosine():
    data = standardize_table(
        *datasets.make_classification(10000, 30, n_informative=15, n_classes=4, random_state=0)
    )
    return create_task(
        mlp(30, 64, 64, 4),
        configure_sgd(0.15, weight_decay=1e-3),
        data,
        (5000, 2000, 3000),
        create_scheduler=configure_cosine_decay(40),
    )


@cache
def pretrain_on_half_the_classes():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        (x, y), model = load_small_cifar10(), create_cnn(3, 5)
        optimizer = Adam(model.parameters(), 2e-3)
        for indices in (y < 5).nonzero().flatten().repeat(2).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(x[indices]), y[indices]).backward()
            optimizer.step()
    return model[:-1].state_dict()


@register_task()
def fine_tuning():
    (x, y), model = load_small_cifar10(), create_cnn(3, 5)
    model[:-1].load_state_dict(pretrain_on_half_the_classes())
    return create_task(
        model, partial(AdamW, lr=5e-4), (x[y >= 5], y[y >= 5] - 5), (1500, 1000, 2000), batch_size=32
    )


@register_task()
def autoencoder():
    x = load_small_mnist()[0].flatten(1)
    return create_task(
        mlp(196, 64, 12, 64, 196), configure_adam(3e-3), (x, x), (3000, 1000, 2000), F.mse_loss
    )


@register_task()
def rare_class():
    """The loss drops as the class priors are learned, plateaus, and then falls much further."""
    x = torch.randn(5000, 10)
    return create_task(
        mlp(10, 32, 32, 2),
        configure_adam(1e-3),
        (x, (x[:, 0] * x[:, 1] > 1.2).long()),
        (1000, 1000, 3000),
    )


@register_task()
def uncentred_target():
    x, y = (torch.tensor(array).float() for array in datasets.make_friedman1(5000, noise=1, random_state=0))
    return create_task(
        mlp(10, 64, 64, 1), configure_adam(3e-3), (x, y[:, None] + 30), (1000, 1000, 3000), F.mse_loss
    )


@register_task()
def rare_shell():
    x = torch.randn(5000, 6)
    model = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 2))
    return create_task(
        model, configure_sgd(0.03), (x, (x[:, :3].norm(dim=1) > 2.5).long()), (1500, 1000, 2500)
    )


@register_task()
def digits_cnn_sgd():
    return create_task(create_cnn(1, 10), configure_sgd(0.02), load_small_mnist(), (3000, 1000, 2000))


@register_task()
def diabetes():
    data = standardize_table(*datasets.load_diabetes(return_X_y=True))
    return create_task(
        mlp(10, 64, 32, 1), configure_adam(1e-3), data, (260, 70, 112), F.mse_loss, batch_size=32
    )


@register_task()
def sigmoids_flat_start():
    layers = [layer for _ in range(2) for layer in (nn.Linear(64, 64), nn.Sigmoid())]
    model = nn.Sequential(nn.Linear(64, 64), nn.Sigmoid(), *layers, nn.Linear(64, 10))
    return create_task(
        model,
        configure_sgd(0.05),
        standardize_table(*datasets.load_digits(return_X_y=True)),
        (1100, 300, 397),
        batch_size=16,
    )


@register_task(300)
def citeseer_one_step():
    return create_citation_task("CiteSeer", configure_adam(0.01, weight_decay=5e-4))


@register_task()
def text_gru():
    return create_task(CharacterGRU(), configure_adam(5e-3), load_character_windows(), (6000, 2000, 3000))


@register_task(30)
def digits_one_cycle():
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(196, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)
    )
    one_cycle = partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=30 * 100)
    return create_task(
        model,
        partial(AdamW, weight_decay=0.1),
        load_small_mnist(),
        (6400, 2000, 4000),
        create_scheduler=one_cycle,
    )


@register_task()
def words():
    """Classify a window of words by which of four groups of Python's help topics it is from."""
    texts = [re.findall("[a-z]+", text.lower()) for text in sorted(set(topics.values()))]
    rows = [
        (text[start : start + 12], n % 4)
        for n, text in enumerate(texts)
        for start in range(0, len(text) - 12, 12)
    ]
    x = torch.tensor([[zlib.crc32(word.encode()) % 2000 for word in window] for window, _ in rows])
    model = nn.Sequential(nn.EmbeddingBag(2000, 32), nn.Dropout(0.2), nn.Linear(32, 4))
    return create_task(
        model, configure_adam(5e-3), (x, torch.tensor([label for _, label in rows])), (2500, 700, 1000)
    )


# In the following tasks, the loss plateaus before it decreases further, or the positive class is rare.


def create_tanh_network(*widths):
    layers = (layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh()))
    return nn.Sequential(*layers)[:-1]


@register_task()
def spiral():
    y, radius = torch.randint(2, (4000,)), torch.rand(4000).sqrt()
    angle = 10 * radius + math.pi * y
    x = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1) + 0.05 * torch.randn(4000, 2)
    return create_task(create_tanh_network(2, 32, 32, 2), configure_adam(3e-3), (x, y), (1500, 1000, 1500))


@register_task()
def two_frequencies():
    x = torch.rand(5000, 1) * 2 - 1
    y = (2 * x).sin() + 0.4 * (11 * x).sin() + 0.1 * torch.randn_like(x)
    model = create_tanh_network(1, 32, 32, 1)
    return create_task(model, configure_adam(3e-3), (x, y), (2500, 1000, 1500), F.mse_loss)


@register_task()
def low_rank_matrix():
    left, right = torch.randn(2, 100, 3) * torch.tensor([1.5, 0.8, 0.5])
    indices = torch.cartesian_prod(torch.arange(100), torch.arange(100))
    y = (left @ right.T).reshape(-1, 1) + 0.2 * torch.randn(10000, 1)
    model = MatrixFactorization(100, 6)
    return create_task(model, configure_sgd(0.1), (indices, y), (4000, 2000, 3000), F.mse_loss)


@register_task(60)
def adding_lstm():
    values, markers = torch.rand(4000, 12), (torch.rand(4000, 12).argsort(1) < 2).float()
    y = (values * markers).sum(1, keepdim=True) + 0.1 * torch.randn(4000, 1)
    data, model = (torch.stack([values, markers], 2), y), SequenceRegressor(nn.LSTM)
    return create_task(model, configure_adam(3e-3), data, (2000, 500, 1000), F.mse_loss)


@register_task()
def rare_positives():
    data = standardize_table(
        *datasets.make_classification(
            12000, 20, n_informative=8, n_clusters_per_class=3, weights=[0.97], random_state=1
        )
    )
    return create_task(mlp(20, 32, 32, 2), configure_adam(1e-3), data, (3000, 1500, 6000))


@register_task()
def image_fit():
    x = torch.rand(5000, 2) * 2 - 1
    y = 0.5 + 0.25 * (4 * x[:, :1]).sin() + 0.25 * (2 * x[:, :1] + 3 * x[:, 1:]).cos()
    return create_task(mlp(2, 64, 64, 1), configure_adam(3e-3), (x, y), (1000, 500, 2000), F.mse_loss)


@register_task(60)
def noisy_step_schedule():
    data = standardize_table(*datasets.make_friedman1(7000, noise=0.5, random_state=2))
    step_decay = partial(lr_scheduler.StepLR, step_size=30)
    return create_task(
        mlp(10, 64, 1),
        configure_sgd(0.05, weight_decay=2e-3),
        data,
        (3000, 1000, 3000),
        F.mse_loss,
        step_decay,
        batch_size=32,
    )


@register_task()
def checkerboard():
    x = torch.rand(6000, 2) * 4 - 2
    y = add_label_noise(x.floor().sum(1).long() % 2, 0.1, 2)
    return create_task(mlp(2, 32, 32, 2), configure_adam(3e-3), (x, y), (3000, 1000, 2000))


@register_task()
def triple_product():
    x = torch.randn(8000, 10)
    y = x[:, :1] + 2 * x[:, 1:4].tanh().prod(1, keepdim=True) + 0.2 * torch.randn(8000, 1)
    model = create_tanh_network(10, 48, 48, 1)
    return create_task(model, configure_adam(2e-3), (x, y), (4000, 1000, 3000), F.mse_loss)


@register_task()
def modular_sum():
    x = torch.randint(13, (6000, 2))
    model = nn.Sequential(nn.Embedding(13, 8), mlp(16, 48, 13))
    y = add_label_noise(x.sum(1) % 13, 0.2, 13)
    return create_task(model, configure_adam(1e-3), (x, y), (2000, 1000, 3000))


@register_task(60)
def delayed_copy_gru():
    x = torch.randn(4000, 14, 2)
    y = x[:, -1, :1] + x[:, 2, 1:] + 0.3 * torch.randn(4000, 1)
    model = SequenceRegressor(nn.GRU)
    return create_task(model, configure_adam(5e-3), (x, y), (2000, 500, 1000), F.mse_loss)


@register_task()
def rare_interaction():
    x = torch.randn(11000, 12)
    y = (x[:, 0] * x[:, 1] - x[:, 2].abs() + 0.3 * torch.randn(11000) > 1.5).long()
    return create_task(mlp(12, 32, 32, 2), configure_adam(1e-3), (x, y), (2500, 1500, 7000))


@register_task(50)
def table_step_schedule():
    data = standardize_table(
        *datasets.make_classification(9000, 24, n_informative=12, n_classes=3, random_state=3)
    )
    step_decay = partial(lr_scheduler.MultiStepLR, milestones=[25, 40])
    return create_task(
        mlp(24, 64, 3),
        configure_sgd(0.15, weight_decay=3e-3),
        data,
        (4000, 2000, 3000),
        create_scheduler=step_decay,
    )
