"""Fine-tune a head on a frozen backbone, with dict batches, DataLoader workers and a validation F1.

    ignite-es train scripts/examples/fine_tune.py:task --monitor f1 --patience 3 --resume

To avoid a download, the backbone is pretrained here on the digits 0 to 4. The head learns 5 to 9.
"""

import torch
import torch.nn.functional as F
from ignite.metrics import Fbeta
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, StackDataset

from ignite_es import EarlyStopping, Task, fit


def pretrain_backbone(images, labels):
    backbone = nn.Sequential(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten())
    model = nn.Sequential(backbone, nn.Linear(16 * 6 * 6, 5))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return backbone


def task():
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float().unsqueeze(1) / 16, torch.tensor(digits.target)
    is_pretraining = labels < 5
    # A frozen module in eval mode stays in eval mode during training, so its BatchNorm statistics are fixed.
    backbone = pretrain_backbone(images[is_pretraining], labels[is_pretraining]).requires_grad_(False).eval()
    model = nn.Sequential(backbone, nn.Dropout(0.2), nn.Linear(16 * 6 * 6, 5))
    # Each worker receives a pickled copy of the dataset, with a file descriptor for each tensor in it.
    samples = StackDataset(image=images[~is_pretraining], label=labels[~is_pretraining] - 5)
    return Task(
        model=model,
        train=DataLoader(samples, batch_size=32, shuffle=True, num_workers=2),
        val=0.25,
        loss=F.cross_entropy,
        optimizer=torch.optim.Adam(model[-1].parameters(), 0.001),
        metrics={"f1": Fbeta(beta=1.0)},
        prepare_batch=lambda batch: (batch["image"], batch["label"]),
        name="fine_tune",
    )


if __name__ == "__main__":
    fit(task, EarlyStopping(patience=3, monitor="f1"), seed=0, resume=True)
