"""Ignite's engines."""

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver
from ignite.metrics import Average

from ignite_es import StoppingEvents
from tests.invariants.hosts.base import BEST_PATH, Runner, ScoredWeights
from tests.invariants.scenario import STEPS_PER_EPOCH
from tests.invariants.workload import VALIDATION_BATCH_COUNT


class IgniteRunner(Runner):
    def __init__(self, workload, stopper, directory):
        super().__init__(workload, stopper, directory)
        self._trainer = trainer = Engine(lambda *_: workload.run_step())
        self._evaluator = evaluator = Engine(lambda _, index: workload.validate_batch(index))
        self._objects = {"model": workload.model, "workload": workload, "trainer": trainer}
        self._objects |= {f"optimizer_{index}": item for index, item in enumerate(workload.optimizers)}
        self._checkpoint_scores = {}
        validation_event = Events.EPOCH_COMPLETED(every=self.scenario.validation_interval)
        Average().attach(evaluator, "loss")
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._finish_iteration)
        trainer.add_event_handler(validation_event, lambda: evaluator.run(range(VALIDATION_BATCH_COUNT)))
        evaluator.add_event_handler(Events.STARTED, workload.swap_in_ema)
        evaluator.add_event_handler(Events.STARTED, lambda: workload.model.eval())
        self._add_user_handlers("before")
        if stopper:
            self._attach_stopper()
        self._add_user_handlers("after")
        evaluator.add_event_handler(Events.COMPLETED, lambda: self.log_metric("val_loss", self._get_score()))
        evaluator.add_event_handler(Events.COMPLETED, workload.swap_out_ema)
        if self.scenario.checkpoints:
            self._add_checkpoints(validation_event)

    def train(self, max_epochs, resume_epoch):
        if resume_epoch:
            is_completed = self.scenario.follow_up == "resume after completion"
            name = f"{'completed' if is_completed else 'epoch'}_checkpoint_{resume_epoch}.pt"
            state = torch.load(self.checkpoint_directory / name, weights_only=False)
            Checkpoint.load_objects(self._objects, state)
        self._trainer.run(range(STEPS_PER_EPOCH), max_epochs=max_epochs)

    def read_checkpoints(self):
        for path in self.checkpoint_directory.glob("scored_*.pt"):
            score = self._checkpoint_scores[int(path.name.split("_")[2])]
            yield ScoredWeights(f"Checkpoint {path.name}", torch.load(path, weights_only=False), score)

    def _attach_stopper(self):
        stopper, workload = self.stopper, self.workload
        has_directory = self.scenario.storage == "checkpoint_dir"
        self._objects["stopper"] = stopper.attach(
            self._trainer,
            self._evaluator,
            workload.model,
            optimizer=workload.optimizers,
            checkpoint_dir=(self.directory / BEST_PATH).parent if has_directory else None,
        )
        self.attach_curves()
        if not self.scenario.user_ema:  # The user's handler has swapped the EMA out by then.
            self._trainer.add_event_handler(
                StoppingEvents.IMPROVED, lambda: self.save_scored_weights("IMPROVED", stopper.best_score)
            )

    def _add_user_handlers(self, position):
        source = f"a COMPLETED handler {position} the stopper's"
        self._evaluator.add_event_handler(
            Events.COMPLETED, lambda: self.save_scored_weights(f"{source} (evaluator)", self._get_score())
        )
        self._trainer.add_event_handler(Events.COMPLETED, lambda: self.export_best_weights(source))

    def _add_checkpoints(self, validation_event):
        trainer, saver = self._trainer, DiskSaver(self.checkpoint_directory, require_empty=False)
        options = {"global_step_transform": lambda *_: trainer.state.epoch}
        if self.scenario.checkpoints != "monitored":
            options["n_saved"] = 1 if self.scenario.checkpoints == "latest" else None
            for event, prefix in (Events.EPOCH_COMPLETED, "epoch"), (Events.COMPLETED, "completed"):
                trainer.add_event_handler(event, Checkpoint(self._objects, saver, prefix, **options))
        elif (
            not self.scenario.user_ema
        ):  # With an EMA, the files would have raw weights without a stopper too.
            objects = {"model": self.workload.model}
            checkpoint = Checkpoint(objects, saver, "scored", self._rank_checkpoint, n_saved=2, **options)
            trainer.add_event_handler(validation_event, checkpoint)

    def _rank_checkpoint(self, trainer):
        self._checkpoint_scores[trainer.state.epoch] = self._get_score()
        return -self._get_score()

    def _get_score(self):
        return self._evaluator.state.metrics["loss"]

    def _finish_iteration(self):
        self.log_metric("train_loss", self._trainer.state.output)
        if self.workload.should_terminate:
            self._trainer.terminate()
