"""The Hugging Face Trainer."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from ignite_es.integrations.transformers import StoppingCallback
from tests.invariants.hosts.base import Runner, ScoredWeights
from tests.invariants.scenario import STEPS_PER_EPOCH
from tests.invariants.workload import VALIDATION_BATCH_COUNT

_LOGGED_NAMES = {"loss": "train_loss", "eval_loss": "val_loss", "learning_rate": "lr", "grad_norm": "norm"}


class WorkloadModule(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.network, self.workload = workload.model["network"], workload

    def forward(self, labels):
        if self.training:
            return {"loss": self.workload.compute_training_loss()}
        return {"loss": self.workload.validate_batch(labels.item())}


class WorkloadTrainer(Trainer):
    def evaluate(self, *args, **kwargs):
        with self.model.workload.use_ema():
            return super().evaluate(*args, **kwargs)


class SavingCallback(TrainerCallback):
    def __init__(self, runner, position):
        self._runner, self._source = runner, f"a callback {position} the stopper's"

    def on_evaluate(self, args, state, control, metrics, **_):
        self._runner.save_scored_weights(f"on_evaluate of {self._source}", metrics["eval_loss"])

    def on_train_end(self, args, state, control, **_):
        self._runner.export_best_weights(f"on_train_end of {self._source}")


class WorkloadCallback(TrainerCallback):
    def __init__(self, runner):
        self._runner, self._workload = runner, runner.workload

    def on_train_begin(self, args, state, control, **_):
        self._runner.attach_curves()

    def on_step_end(self, args, state, control, **_):
        self._workload.loss_bias.grad = None  # The Trainer clears only the model's gradients.
        self._workload.finish_step()
        if self._workload.should_terminate:
            control.should_training_stop = True

    def on_log(self, args, state, control, logs, **_):
        for name in sorted(logs.keys() & _LOGGED_NAMES.keys()):
            self._runner.log_metric(_LOGGED_NAMES[name], logs[name])

    def on_save(self, args, state, control, **_):
        path = Path(args.output_dir, f"checkpoint-{state.global_step}", "workload.pt")
        torch.save(self._workload.state_dict(), path)


class TransformersRunner(Runner):
    def train(self, max_epochs, resume_epoch):
        callbacks = [
            SavingCallback(self, "before"),
            *([StoppingCallback(self.stopper)] if self.stopper else []),
            SavingCallback(self, "after"),
            WorkloadCallback(self),
        ]
        self._trainer = WorkloadTrainer(
            WorkloadModule(self.workload),
            self._create_arguments(max_epochs),
            train_dataset=[{"labels": index} for index in range(STEPS_PER_EPOCH)],
            eval_dataset=[{"labels": index} for index in range(VALIDATION_BATCH_COUNT)],
            callbacks=callbacks,
            optimizers=(self.workload.optimizers[0], None),
        )
        self._trainer.remove_callback(PrinterCallback)
        path = resume_epoch and self.checkpoint_directory / f"checkpoint-{resume_epoch * STEPS_PER_EPOCH}"
        if path:
            self.workload.load_state_dict(torch.load(path / "workload.pt", weights_only=True))
        self._trainer.train(path and str(path))

    def read_checkpoints(self):
        state = self._trainer.state
        if self.stopper.best_score is None:
            return
        yield ScoredWeights("best_metric", None, state.best_metric, is_best=True)
        # After an exception the Trainer saves nothing, so it may have no best checkpoint.
        has_failed = self.stopper.reason in ("error", "interrupted")
        if state.best_model_checkpoint or (self.scenario.checkpoints and not has_failed):
            weights = load_weights(state.best_model_checkpoint)
            yield ScoredWeights("best_model_checkpoint", weights, self.stopper.best_score, is_best=True)
        if self.scenario.user_ema:  # The checkpoints would have raw weights without a stopper too.
            return
        for path in self.checkpoint_directory.glob("checkpoint-*/trainer_state.json"):
            saved = json.loads(path.read_text())
            if path.parent.name.endswith("-best"):  # It has the best weights and the last step's state.
                yield ScoredWeights(path.parent.name, load_weights(path.parent), saved["best_metric"])
                continue
            for row in saved["log_history"]:
                if row["step"] == saved["global_step"] and "eval_loss" in row:
                    yield ScoredWeights(path.parent.name, load_weights(path.parent), row["eval_loss"])

    def _create_arguments(self, max_epochs):
        interval = self.scenario.validation_interval
        checkpoint_options = {
            None: {"save_strategy": "no"},
            "monitored": {"save_strategy": "best", "metric_for_best_model": "loss"},
            "latest": {"save_strategy": "epoch", "save_total_limit": 2},
            "every epoch": {"save_strategy": "epoch"},
            "before validation": {"save_strategy": "steps", "save_steps": STEPS_PER_EPOCH},
        }
        return TrainingArguments(
            str(self.checkpoint_directory),
            disable_tqdm=True,
            eval_steps=interval * STEPS_PER_EPOCH,
            eval_strategy="epoch" if interval == 1 else "steps",
            logging_steps=1,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            num_train_epochs=max_epochs,
            per_device_eval_batch_size=1,
            per_device_train_batch_size=1,
            report_to="none",
            use_cpu=True,
            **checkpoint_options[self.scenario.checkpoints],
        )


def load_weights(directory):
    path = Path(directory or "", "model.safetensors")
    return {name: value.clone() for name, value in load_file(path).items()} if path.is_file() else {}
