"""Early stopping in a plain training loop: regression on scikit-learn's diabetes data."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes
from torch import nn

from ignite_es import EarlyStopping

torch.manual_seed(0)
features, targets = (torch.tensor(array).float() for array in load_diabetes(return_X_y=True))
x, y = features * 20, (targets.unsqueeze(1) - 150) / 75
x_train, y_train, x_val, y_val = x[:350], y[:350], x[350:], y[350:]

model = nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.003)

stopper = EarlyStopping(patience=5, path="runs/examples/plain_loop/best.pt", overwrite=True, verbose=True)
for _ in range(200):
    for indices in torch.randperm(len(x_train)).split(32):
        optimizer.zero_grad()
        F.mse_loss(model(x_train[indices]), y_train[indices]).backward()
        optimizer.step()
    with torch.no_grad():
        val_loss = F.mse_loss(model(x_val), y_val)
    if stopper(val_loss, model):
        break
stopper.restore_best(model)

print(f"Best epoch {stopper.best_epoch}, validation loss {F.mse_loss(model(x_val), y_val).item():.4f}")
