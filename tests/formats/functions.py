"""A task with user-defined functions. A released version trained it into `run-2-functions`.

That run was on Python 3.12 and torch 2.11, and its fingerprint has digests of the functions' bytecode.
"""

import torch
import torch.nn.functional as F
from torch import nn

from ignite_es import EarlyStopping, Task, fit


class ScaledLinear(nn.Linear):
    def __init__(self, initial_width):
        super().__init__(2, 1)
        self.scale, self.cached_width = 0.5, initial_width
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x):
        self.cached_width = self.cached_width or x.shape[1]
        return super().forward(x * self.scale)


def train(run_dir, max_epochs, delta=1.0, initial_width=2, **options):
    # Integers, so that the data is the same on every machine.
    x, model = (torch.arange(80).reshape(40, 2) * 7 % 11 - 5).float(), ScaledLinear(initial_width)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)
    task = Task(
        model=model,
        train=(x[:30], x[:30, :1] * 3),
        val=(x[30:], x[30:, :1] * 3),
        loss=lambda output, target: F.huber_loss(output, target, delta=delta),
        metrics={"max_error": lambda output, target: (output - target).abs().max()},
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.9**epoch),
        batch_size=30,
    )
    defaults = {"seed": 0, "device": "cpu", "curves": False, "verbose": False}
    return fit(task, EarlyStopping(patience=9), run_dir=run_dir, max_epochs=max_epochs, **defaults | options)
