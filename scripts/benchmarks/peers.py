"""Baseline trainers, each with its own early stopping and checkpoints. Each returns its epoch count."""

import copy
import logging
import math
import warnings

import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint, EarlyStopping
from ignite.metrics import Accuracy, Loss


def train_tutorial_loop(workload, output_directory, timer):
    """Call `.item()` on the loss at each step, and save each new best to a file."""
    model, optimizer, best_score, wait_count = workload.model, workload.create_optimizer(), -math.inf, 0
    timer.start()
    for epoch in range(1, workload.max_epochs + 1):
        model.train()
        total_loss = 0.0
        for x, y in workload.move_to_device(workload.train):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            total_loss += loss.item()
            if workload.name == "cora":  # The GCN tutorial computes training accuracy in an extra pass.
                (model(x).argmax(1) == y).sum().item()
        if epoch % workload.eval_every == 0:
            wait_count += 1
            if (score := workload.get_score(workload.evaluate(workload.val))) > best_score:
                best_score, wait_count = score, 0
                torch.save(model.state_dict(), output_directory / "best.pt")
            if wait_count >= workload.patience:
                break
    model.load_state_dict(torch.load(output_directory / "best.pt", weights_only=True))
    return epoch


def train_plain_loop(workload, output_directory, timer):
    """Train without logging or writing files."""
    model, optimizer, best_score, wait_count = workload.model, workload.create_optimizer(), -math.inf, 0
    timer.start()
    for epoch in range(1, workload.max_epochs + 1):
        model.train()
        for x, y in workload.train:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        if epoch % workload.eval_every == 0:
            wait_count += 1
            if (score := workload.get_score(workload.evaluate(workload.val))) > best_score:
                best_score, wait_count, best_weights = score, 0, copy.deepcopy(model.state_dict())
            if wait_count >= workload.patience:
                break
    model.load_state_dict(best_weights)
    return epoch


def train_with_ignite(workload, output_directory, timer):
    model, prepare_batch = workload.model, lambda batch, **_: next(workload.move_to_device([batch]))
    trainer = create_supervised_trainer(
        model, workload.create_optimizer(), F.cross_entropy, prepare_batch=prepare_batch
    )
    metrics = {"loss": Loss(F.cross_entropy), "accuracy": Accuracy()}
    evaluator = create_supervised_evaluator(model, metrics, prepare_batch=prepare_batch)

    def get_score(engine):
        return workload.get_score(engine.state.metrics)

    checkpoint = Checkpoint({"model": model}, output_directory, score_function=get_score, score_name="score")
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED(every=workload.eval_every), lambda: evaluator.run(workload.val)
    )
    evaluator.add_event_handler(Events.COMPLETED, EarlyStopping(workload.patience, get_score, trainer))
    evaluator.add_event_handler(Events.COMPLETED, checkpoint)
    timer.start()
    trainer.run(workload.train, workload.max_epochs)
    model.load_state_dict(torch.load(checkpoint.last_checkpoint, weights_only=True))
    return trainer.state.epoch


def train_with_lightning(workload, output_directory, timer):
    from lightning_peer import BenchmarkModule, create_callbacks, create_trainer

    model = workload.model

    def compute_loss(batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def compute_score(batch):
        output, y = model(batch[0]), batch[1]
        metrics = {"loss": F.cross_entropy(output, y), "accuracy": (output.argmax(1) == y).float().mean()}
        return workload.get_score(metrics)

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    options = {"compute_score": compute_score, "monitor": "score", "on_start": timer.start}
    module = BenchmarkModule(model, workload.create_optimizer(), compute_loss, **options)
    stopper, checkpoint = create_callbacks(
        workload.patience, output_directory, "score", "max", save_weights_only=False
    )
    with warnings.catch_warnings(action="ignore"):
        trainer = create_trainer(
            workload.max_epochs,
            accelerator=workload.device.type,
            check_val_every_n_epoch=workload.eval_every,
            callbacks=[stopper, checkpoint],
        )
        trainer.fit(module, workload.train, workload.val)
    module.restore_best_weights(checkpoint)
    module.to(workload.device)
    return trainer.current_epoch
