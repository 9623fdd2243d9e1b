"""The LightningModule and the Trainer of all benchmarks."""

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint


class BenchmarkModule(lightning.LightningModule):
    """Trains `model` on `compute_loss(batch)`, and logs `compute_score(batch)`, by default the loss.

    The score is logged as `monitor`, weighted by `log_batch_size` or else by the batch's length.
    `on_start` and `on_epoch_end` run in module hooks, because Lightning would dispatch to an additional
    `Callback` several times per step.
    """

    def __init__(
        self,
        model,
        optimizer,
        compute_loss,
        *,
        scheduler=None,
        scheduler_interval="step",
        compute_score=None,
        monitor="val_loss",
        log_batch_size=None,
        on_start=None,
        on_epoch_end=None,
    ):
        super().__init__()
        self.model, self.optimizer = model, optimizer
        self.compute_loss, self.compute_score = compute_loss, compute_score or compute_loss
        self.schedulers = [{"scheduler": scheduler, "interval": scheduler_interval}] if scheduler else []
        self.monitor, self.log_batch_size = monitor, log_batch_size
        self.on_start, self.on_epoch_end = on_start, on_epoch_end

    def training_step(self, batch):
        return self.compute_loss(batch)

    def validation_step(self, batch):
        self.log(self.monitor, self.compute_score(batch), batch_size=self.log_batch_size or len(batch[0]))

    def configure_optimizers(self):
        return [self.optimizer], self.schedulers

    def on_train_start(self):
        if self.on_start:
            self.on_start()

    def on_train_epoch_end(self):
        if self.on_epoch_end:
            self.on_epoch_end()

    def restore_best_weights(self, checkpoint):
        self.load_state_dict(torch.load(checkpoint.best_model_path, weights_only=True)["state_dict"])


def create_task_module(task, **options):
    def compute_loss(batch):
        return task.loss(task.model(batch[0]), batch[1])

    return BenchmarkModule(task.model, task.optimizer, compute_loss, **options)


def create_callbacks(patience, output_directory, monitor="val_loss", mode="min", save_weights_only=True):
    """Return Lightning's `EarlyStopping` and `ModelCheckpoint`."""
    return [
        EarlyStopping(monitor, mode=mode, patience=patience),
        ModelCheckpoint(output_directory, monitor=monitor, mode=mode, save_weights_only=save_weights_only),
    ]


def create_trainer(max_epochs, **options):
    """Return a Trainer without logger, progress bar and summary. `options` override these defaults."""
    defaults = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    defaults |= {"accelerator": "cpu", "devices": 1, "num_sanity_val_steps": 0}
    return lightning.Trainer(max_epochs=max_epochs, **defaults | options)
