"""Five folds from a DataFrame to test predictions, on the Wisconsin breast cancer data in scikit-learn."""

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from torch import nn

from ignite_es import Task, cross_validate

features, target = load_breast_cancer(return_X_y=True, as_frame=True)
x, x_test, y, y_test = train_test_split(features, target, random_state=0)


def create_model():
    return nn.Sequential(nn.BatchNorm1d(30), nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 1))


def make_task():
    optimizer = torch.optim.Adam((model := create_model()).parameters(), 0.01)
    return Task(model=model, train=(x, y), loss=nn.BCEWithLogitsLoss(), optimizer=optimizer)


if __name__ == "__main__":
    folds = cross_validate(make_task, cv=5, seed=0, verbose=False)
    probabilities = folds.predict_proba(x_test)[:, 1]
    print(folds, f"test AUC {roc_auc_score(y_test, probabilities):.3f}")
