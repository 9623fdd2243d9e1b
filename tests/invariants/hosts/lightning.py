"""Lightning's Trainer."""

import signal
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger

from ignite_es.integrations.lightning import StoppingCallback
from tests.invariants.hosts.base import Runner, ScoredWeights
from tests.invariants.scenario import STEPS_PER_EPOCH
from tests.invariants.workload import VALIDATION_BATCH_COUNT


class WorkloadModule(LightningModule):
    def __init__(self, workload):
        super().__init__()
        self.network, self.workload = workload.model["network"], workload
        self.automatic_optimization = len(workload.optimizers) == 1

    def configure_optimizers(self):
        return self.workload.optimizers

    def training_step(self, batch, _):
        if self.automatic_optimization:
            loss = self.workload.compute_training_loss()
        else:
            for optimizer in self.optimizers():
                loss = self._run_manual_step(optimizer)
        self.log("train_loss", loss, batch_size=1)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.workload.validate_batch(index), batch_size=1)

    def on_validation_start(self):
        self.workload.swap_in_ema()

    def on_validation_end(self):
        self.workload.swap_out_ema()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["workload"] = self.workload.state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.workload.load_state_dict(checkpoint["workload"])

    def _run_manual_step(self, optimizer):
        if is_toggled := self.workload.scenario.optimizers == "toggled":
            self.toggle_optimizer(optimizer)
        try:
            optimizer.zero_grad()
            self.manual_backward(loss := self.workload.compute_training_loss())
            optimizer.step()
        finally:
            if is_toggled:
                self.untoggle_optimizer(optimizer)
        return loss


class RecordingLogger(Logger):
    name, version = "recording", 0

    def __init__(self, runner):
        super().__init__()
        self._runner = runner

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self._runner.log_metric(name, value)

    def log_hyperparams(self, *_, **__):
        pass


class SavingCallback(Callback):
    def __init__(self, runner, position):
        self._runner, self._source = runner, f"a callback {position} the stopper's"

    def on_validation_end(self, trainer, module):
        score = trainer.callback_metrics["val_loss"]
        self._runner.save_scored_weights(f"on_validation_end of {self._source}", score)

    def on_train_end(self, trainer, module):
        self._runner.export_best_weights(f"on_train_end of {self._source}")


class WorkloadCallback(Callback):
    def __init__(self, runner):
        self._runner = runner

    def on_train_start(self, trainer, module):
        self._runner.attach_curves()

    def on_train_batch_end(self, trainer, module, *_):
        module.workload.finish_step()
        if module.workload.should_terminate:
            trainer.should_stop = True


class LightningRunner(Runner):
    def __init__(self, workload, stopper, directory):
        super().__init__(workload, stopper, directory)
        self._module, self._checkpoint = WorkloadModule(workload), self._create_checkpoint()
        callbacks = [
            SavingCallback(self, "before"),
            *([StoppingCallback(stopper)] if stopper else []),
            SavingCallback(self, "after"),
            WorkloadCallback(self),
            *([self._checkpoint] if self._checkpoint else []),
        ]
        self._trainer = Trainer(
            accelerator="cpu",
            callbacks=callbacks,
            check_val_every_n_epoch=self.scenario.validation_interval,
            default_root_dir=directory,
            enable_checkpointing=bool(self._checkpoint),
            enable_model_summary=False,
            enable_progress_bar=False,
            log_every_n_steps=1,
            logger=RecordingLogger(self),
            num_sanity_val_steps=0,
        )

    def train(self, max_epochs, resume_epoch):
        path = resume_epoch and self.checkpoint_directory / f"epoch={resume_epoch - 1}.ckpt"
        batches = torch.arange(STEPS_PER_EPOCH), torch.arange(VALIDATION_BATCH_COUNT)
        self._trainer.fit_loop.max_epochs = max_epochs
        sigint_handler = signal.getsignal(signal.SIGINT)
        try:
            self._trainer.fit(self._module, *batches, ckpt_path=path, weights_only=False)
        except SystemExit as error:  # After a KeyboardInterrupt, Lightning ignores SIGINT and exits.
            raise KeyboardInterrupt from error
        finally:
            signal.signal(signal.SIGINT, sigint_handler)

    def read_checkpoints(self):
        checkpoint, best_score = self._checkpoint, self.stopper.best_score
        if best_score is None:
            return
        if "val_loss" in (metrics := self._trainer.callback_metrics):
            yield ScoredWeights("callback_metrics", None, float(metrics["val_loss"]), is_best=True)
        if not checkpoint:
            return
        score = best_score if checkpoint.best_model_score is None else float(checkpoint.best_model_score)
        yield ScoredWeights("best_model_path", load_weights(checkpoint.best_model_path), score, is_best=True)
        if not self.scenario.user_ema:  # With an EMA, the files could have raw weights without a stopper too.
            for path, score in checkpoint.best_k_models.items():
                if score.isfinite():  # Lightning records NaN as infinity.
                    yield ScoredWeights(f"best_k_models {Path(path).name}", load_weights(path), float(score))

    def _create_checkpoint(self):
        steps_per_epoch = STEPS_PER_EPOCH * len(self.workload.optimizers)
        options = {
            "monitored": {"monitor": "val_loss", "save_top_k": 2},
            "latest": {},
            "every epoch": {"save_top_k": -1, "save_on_train_epoch_end": True},
            "before validation": {"save_top_k": -1, "every_n_train_steps": steps_per_epoch},
        }
        kind = self.scenario.checkpoints
        return kind and ModelCheckpoint(self.checkpoint_directory, "{epoch}", **options[kind])


def load_weights(path):
    return torch.load(path, weights_only=False)["state_dict"] if Path(path).is_file() else {}
