"""Train a new head on a frozen backbone, then all layers. The second stage cannot make the model worse.

To avoid a download, the backbone is pretrained here on the digits 0 to 4. The two stages learn 5 to 9.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

from ignite_es import Task, fit

images, labels = map(torch.tensor, load_digits(return_X_y=True))
source_data = images[labels < 5] / 16, labels[labels < 5]
target_data = images[labels >= 5] / 16, labels[labels >= 5] - 5


def train(model, data, lr):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr)
    task = Task(model=model, train=data, val=0.3, loss=nn.CrossEntropyLoss(), optimizer=optimizer)
    return fit(task, max_epochs=20, seed=0, verbose=False)


def main(second_lr=0.003):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
    train(nn.Sequential(backbone, nn.Linear(64, 5)), source_data, 0.01)
    model = nn.Sequential(backbone.requires_grad_(False), nn.Linear(64, 5))
    first = train(model, target_data, 0.02)
    second = train(model.requires_grad_(True), target_data, second_lr)
    print(first, second, sep="\n")
    return first, second


if __name__ == "__main__":
    main()
