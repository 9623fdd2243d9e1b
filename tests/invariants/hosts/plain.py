"""A plain loop."""

from statistics import fmean

import torch

from tests.invariants.hosts.base import Runner
from tests.invariants.scenario import STEPS_PER_EPOCH
from tests.invariants.workload import VALIDATION_BATCH_COUNT


class PlainRunner(Runner):
    def __init__(self, workload, stopper, directory):
        super().__init__(workload, stopper, directory)
        self._objects = {"model": workload.model, "workload": workload}
        self._objects |= {f"optimizer_{index}": item for index, item in enumerate(workload.optimizers)}
        if stopper:
            self._objects["stopper"] = stopper.watch(workload.model, workload.optimizers)
        self.attach_curves()

    def train(self, max_epochs, resume_epoch):
        if resume_epoch:
            self._load_checkpoint(resume_epoch)
        try:
            self._run_epochs(max_epochs)
        finally:
            # A loop that is continued restores the best weights only after its last part.
            is_paused = self.scenario.follow_up == "continue" and max_epochs < self.scenario.max_epochs
            if self.stopper and not is_paused:
                self.stopper.restore_best(self.workload.model)

    def _run_epochs(self, max_epochs):
        workload, stopper = self.workload, self.stopper
        for epoch in range(workload.step // STEPS_PER_EPOCH + 1, max_epochs + 1):
            if stopper and stopper.early_stop:
                return
            for _ in range(STEPS_PER_EPOCH):
                self.log_metric("train_loss", workload.run_step())
                if workload.should_terminate:
                    return
            if epoch % self.scenario.validation_interval == 0:
                stopper(self._validate) if stopper else self._validate()
            if self.scenario.checkpoints:
                self.checkpoint_directory.mkdir(parents=True, exist_ok=True)
                state = {name: item.state_dict() for name, item in self._objects.items()}
                torch.save(state, self.checkpoint_directory / f"epoch_{epoch}.pt")

    def _validate(self):
        with self.workload.use_ema():
            self.workload.model.eval()
            score = fmean(self.workload.validate_batch(i).item() for i in range(VALIDATION_BATCH_COUNT))
            self.save_scored_weights("the validation function", score)
        self.log_metric("val_loss", score)
        return score

    def _load_checkpoint(self, epoch):
        state = torch.load(self.checkpoint_directory / f"epoch_{epoch}.pt", weights_only=False)
        for name, item in self._objects.items():
            item.load_state_dict(state[name])
