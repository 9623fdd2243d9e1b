"""Models and generated data for on_device.py. None of them is adapted for CUDA graph capture."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from ignite_es.reference import cifar10, cora, mnist


@dataclass
class Workload:
    """`create_samples(n)` returns inputs and targets. Validation uses a quarter of the training count."""

    create_model: Callable
    create_samples: Callable
    batch_size: int
    step_count: int
    loss: Callable = F.cross_entropy
    clip_norm: float | None = None
    #: Whether a cosine scheduler updates the learning rate after each step.
    is_scheduled: bool = False


def create_labeled_samples(shape, class_count, sample_count):
    return torch.randn(sample_count, *shape), torch.randint(class_count, [sample_count])


def create_tokens(length, vocabulary_size, class_count, sample_count):
    tokens = torch.randint(1, vocabulary_size, [sample_count, length])
    lengths = torch.randint(length // 2, length + 1, [sample_count, 1])
    return tokens * (torch.arange(length) < lengths), torch.randint(class_count, [sample_count])


def create_text(sample_count):
    tokens = torch.randint(50257, [sample_count, 65])
    return tokens[:, :-1].clone(), tokens[:, 1:].clone()


def create_graph(_):
    from torch_geometric.data import Data

    nodes = torch.arange(2708)
    features, edges = (torch.rand(2708, 1433) < 0.013).float(), torch.randint(2708, (2, 10556))
    return Data(x=features, y=nodes % 7, edge_index=edges, train_mask=nodes < 140, val_mask=nodes >= 2208)


def create_tabular_mlp():
    blocks = [(nn.Linear(n, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1)) for n in (54, 256, 256)]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(256, 7))


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 40))
        self.decoder = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784))

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        return self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()), mean, log_variance


def compute_vae_loss(output, target):
    logits, mean, log_variance = output
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
    return (F.binary_cross_entropy_with_logits(logits, target, reduction="none").sum(1) + divergence).mean()


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 64, 2, batch_first=True), nn.Linear(64, 12)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def create_transformer():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 4)
    return nn.Sequential(nn.Embedding(1000, 128), encoder, nn.Flatten(), nn.Linear(64 * 128, 10))


def create_resnet(depth, class_count):
    from torchvision.models import get_model

    return get_model(f"resnet{depth}", num_classes=class_count)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(self.create_block(*widths) for widths in ((3, 16), (16, 32), (32, 64)))
        self.up = nn.ModuleList(self.create_block(*widths) for widths in ((96, 32), (48, 16)))
        self.head = nn.Conv2d(16, 4, 1)

    @staticmethod
    def create_block(input_width, width):
        stages = [
            (nn.Conv2d(n, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
            for n in (input_width, width)
        ]
        return nn.Sequential(*stages[0], *stages[1])

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for block, skip in zip(self.up, skips[1::-1], strict=True):
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skip], 1))
        return self.head(x)


class TextClassifier(nn.Module):
    def __init__(self):
        from transformers import BertConfig, BertForSequenceClassification

        super().__init__()
        self.bert = BertForSequenceClassification(
            BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        )

    def forward(self, tokens):
        return self.bert(input_ids=tokens, attention_mask=(tokens > 0).long()).logits


class LoraGPT2(nn.Module):
    def __init__(self):
        from peft import LoraConfig, get_peft_model
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        config = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
        self.gpt2 = get_peft_model(GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False)), config)

    def forward(self, tokens):
        return self.gpt2(input_ids=tokens).logits


def compute_token_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


WORKLOADS = {
    "tabular": Workload(create_tabular_mlp, partial(create_labeled_samples, [54], 7), 256, 400),
    "vae": Workload(VAE, lambda n: (torch.rand(n, 784),) * 2, 128, 400, compute_vae_loss),
    "lstm": Workload(
        Forecaster, lambda n: (torch.randn(n, 48, 8), torch.randn(n, 12)), 64, 300, F.mse_loss, 1
    ),
    "transformer": Workload(
        create_transformer, partial(create_tokens, 64, 1000, 10), 64, 150, clip_norm=1, is_scheduled=True
    ),
    "resnet18": Workload(
        partial(create_resnet, 18, 10), partial(create_labeled_samples, [3, 32, 32], 10), 128, 150
    ),
    "unet": Workload(UNet, lambda n: (torch.randn(n, 3, 64, 64), torch.randint(4, [n, 64, 64])), 16, 150),
    "minilm": Workload(
        TextClassifier, partial(create_tokens, 64, 30522, 2), 32, 100, clip_norm=1, is_scheduled=True
    ),
    "lora": Workload(LoraGPT2, create_text, 8, 80, compute_token_loss, clip_norm=1, is_scheduled=True),
    "resnet50": Workload(
        partial(create_resnet, 50, 100), partial(create_labeled_samples, [3, 224, 224], 100), 32, 50
    ),
}
REFERENCE_WORKLOADS = {
    "mlp": Workload(mnist.create_model, partial(create_labeled_samples, [1, 28, 28], 10), 64, 750),
    "cnn": Workload(cifar10.create_model, partial(create_labeled_samples, [3, 32, 32], 10), 64, 625),
    "gcn": Workload(partial(cora.GCN, 1433, 128, 64, 7), create_graph, 1, 1),
}
