"""MONAI's engines subclass Ignite's, override `run`, and load checkpoints when they start."""

import pytest
import torch
from ignite.metrics import Loss
from torch.utils.data import DataLoader

from ignite_es import EarlyStopping
from tests import zoo
from tests.helpers import assert_same, create_samples, load
from tests.loops import VAL_DATA, compute_validation_loss

engines, handlers = pytest.importorskip("monai.engines"), pytest.importorskip("monai.handlers")


def create_loader(samples, batch_size):
    return DataLoader([{"image": x, "label": y} for x, y in zip(*samples, strict=True)], batch_size)


def train(directory, epochs, resume_from=None):
    torch.manual_seed(0)
    model, loss = zoo.create_mlp_with(), torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    metric = {"val_loss": Loss(loss, lambda output: (output["pred"], output["label"]))}
    evaluator = engines.SupervisedEvaluator(
        "cpu", create_loader(VAL_DATA, 30), model, key_val_metric=metric, decollate=False
    )
    trainer = engines.SupervisedTrainer(
        "cpu", epochs, create_loader(create_samples(60), 6), model, optimizer, loss, decollate=False
    )
    handlers.ValidationHandler(1, evaluator).attach(trainer)
    stopper = EarlyStopping(3, average=True).attach(trainer, evaluator, model, checkpoint_dir=directory)
    to_save = {"model": model, "optimizer": optimizer, "trainer": trainer, "stopper": stopper}
    handlers.CheckpointSaver(f"{directory}-last", to_save, save_interval=1, n_saved=1).attach(trainer)
    if resume_from:
        handlers.CheckpointLoader(resume_from, to_save).attach(trainer)
    trainer.run()
    assert compute_validation_loss(model) == pytest.approx(stopper.best_score)
    return stopper


def test_supervised_trainer_stops_averages_and_resumes():
    uninterrupted, first = train("uninterrupted", 50), train("run", 2)
    resumed = train("run", 50, "run-last/checkpoint_epoch=2.pt")
    assert (first.reason, uninterrupted.reason, uninterrupted.best_weights) == (
        "max_epochs",
        "patience",
        "averaged",
    )
    assert_same(vars(resumed.report), vars(uninterrupted.report))
    assert_same(load(resumed.best_path), load(uninterrupted.best_path))
