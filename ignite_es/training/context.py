"""Preparation of a task for training with the given options."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ignite_es.errors import UsageError
from ignite_es.handlers.early_stopping import EarlyStopping
from ignite_es.rules.monitor import TRAIN_LOSS, add_val_aliases, read_score
from ignite_es.stopping.averaging import create_averaging
from ignite_es.stopping.controller import StoppingController
from ignite_es.stopping.optimizers import ScheduleFreeOptimizers, requires_closure
from ignite_es.stopping.plateau import Plateau, create_plateau
from ignite_es.stopping.protocols import get_controller
from ignite_es.training.data.batches import move_to_device
from ignite_es.training.data.source import DataSource, count_optimizer_steps
from ignite_es.training.data.splits import DataSplits, require_same_data_on_all_ranks
from ignite_es.training.devices import align_optimizer_state, move_model_to_device
from ignite_es.training.evaluation.evaluator import evaluate_source
from ignite_es.training.evaluation.metrics import RATIO_METRICS, validate_metrics
from ignite_es.training.forward import ForwardPass
from ignite_es.training.gradient_sync import GradientSynchronizer
from ignite_es.training.optimizer_kernels import FusedKernels
from ignite_es.training.options import Options
from ignite_es.training.records import find_fit_record, select_split_seed
from ignite_es.training.rng import RNGState, seed_everything
from ignite_es.training.schedulers import SchedulerGroup
from ignite_es.training.task import Task
from ignite_es.utils import distributed
from ignite_es.weights.module_state import eval_mode
from ignite_es.weights.state_dict import unwrap_model
from ignite_es.weights.tensors import is_sharded


class TrainingContext:
    """Moves the model to its device, creates the data sources, and rejects incompatible options."""

    def __init__(self, task: Task, options: Options) -> None:
        task.__post_init__()  # Validate again, since fields may have been assigned after construction.
        average = True if options.average is None else options.average
        self.stopper = EarlyStopping.auto(average=average) if options.stopping is None else options.stopping
        self.controller: StoppingController = get_controller(self.stopper)
        self.plateau = self._select_plateau(options)
        stopper_averaging = self.controller.features.configured_averaging
        self.schedule_free = ScheduleFreeOptimizers(task.optimizers)
        self.averaging = (
            None if self.schedule_free else stopper_averaging or create_averaging(options.average)
        )
        self.task = task
        self.options = replace(options, average=self.averaging is not None, plateau=self.plateau or False)
        self.device = move_model_to_device(task.model, options.device)
        self.forward = ForwardPass(task, self.device)
        self.split_seed = select_split_seed(task.model, options.seed)
        is_trained = find_fit_record(task.model).split_seed is not None
        self.eval_on_start = is_trained if options.eval_on_start is None else options.eval_on_start
        self.splits = splits = DataSplits(task, self.device, self.split_seed)
        self.val = splits.select_subset(splits.val, options.val_subset)
        self.train = self._drop_untrainable_batch(splits.train)
        self.schedulers = SchedulerGroup(
            task, count_optimizer_steps(self.train, options.accumulate), options.max_epochs
        )
        self._validate_option_compatibility()
        self.refit_source = (
            self._drop_untrainable_batch(splits.concat_train_and_val()) if options.refit else None
        )
        if options.refit or options.channels_last or distributed.get_world_size() > 1:
            self._initialize_lazy_modules()
        if options.channels_last:
            task.model.to(memory_format=torch.channels_last)
        for optimizer in task.optimizers:
            align_optimizer_state(optimizer)
        self.fused_kernels = FusedKernels(task.optimizers)
        self.sources = {"val": self.val, "test": splits.test, "train": self.train}
        require_same_data_on_all_ranks(self.sources)
        self.gradient_synchronizer = (
            self._set_up_data_parallel() if distributed.get_world_size() > 1 else None
        )
        validate_metrics(
            task.metrics, any(source and source.is_replicated for source in (self.val, splits.test))
        )
        self._validate_monitored_metrics()

    def _select_plateau(self, options: Options) -> Plateau | None:
        fit_plateau = create_plateau(options.plateau)
        stopper_plateau = self.controller.features.configured_plateau
        if fit_plateau and stopper_plateau:
            raise UsageError("The stopper already has a plateau. Pass plateau= to it or to fit, not to both.")
        return replace(fit_plateau) if fit_plateau else stopper_plateau

    def _drop_untrainable_batch(self, source: DataSource) -> DataSource:
        """`BatchNorm1d` cannot train on one sample, so drop a last batch with fewer than two per rank."""
        has_batch_norm = any(
            isinstance(module, nn.BatchNorm1d | nn.LazyBatchNorm1d) for module in self.task.model.modules()
        )
        return source.drop_small_last_batch(2 * distributed.get_world_size()) if has_batch_norm else source

    def _validate_option_compatibility(self) -> None:
        options, intervals, task = self.options, self.schedulers.intervals, self.task
        is_distributed, is_async = distributed.get_world_size() > 1, options.validate_on is not None
        uses_grad_scaler = options.precision == "float16"
        has_closure = any(map(requires_closure, task.optimizers))
        if is_distributed and not self.controller.store.process_group.is_enabled:
            raise UsageError("fit must synchronize the ranks. Remove distributed=False from the stopper.")
        if uses_grad_scaler and (task.step or has_closure):
            raise UsageError(
                "float16 loss scaling does not support a custom step or an optimizer with a closure. "
                "Use bfloat16 or float32."
            )
        conflicts = [
            (
                is_async and self.plateau,
                "validate_on delays the scores that a plateau needs immediately.",
            ),
            (
                options.refit and self.plateau and self.plateau.rewind,
                "refit cannot reproduce a plateau with rewind=True.",
            ),
            (
                is_async and self.controller.store.frozen_filter.is_partial,
                "validate_on copies the frozen weights too.",
            ),
            (is_async and is_distributed, "validate_on works in one process only."),
            (options.accumulate > 1 and task.step, "accumulate does not support a custom step."),
            (
                options.refit and any(map(is_sharded, task.model.parameters())),
                "refit needs an unsharded model.",
            ),
            (options.refit and options.run_dir is False, "refit needs a run directory to save its model in."),
            (
                options.plateau and "check" in intervals,
                "plateau and ReduceLROnPlateau would both reduce the learning rate.",
            ),
            (
                is_async and "check" in intervals,
                "validate_on delays the scores that ReduceLROnPlateau needs.",
            ),
            (options.refit and "check" in intervals, "refit has no validation scores for ReduceLROnPlateau."),
            (
                options.refit and "step" in intervals,
                "refit takes more steps than the scheduler is configured for.",
            ),
        ]
        for is_conflict, cause in conflicts:
            if is_conflict:
                raise UsageError(f"{cause} Turn {cause.split()[0]} off.")

    def _validate_monitored_metrics(self) -> None:
        """Reject an unknown name now, unless the loss, a metric or a handler may add names."""
        task, policy = self.task, self.controller.policy
        has_fixed_names = all(type(metric) in RATIO_METRICS for metric in task.metrics.values())
        if has_fixed_names and self.forward.torch_loss and not (self.options.handlers or task.evaluate):
            metrics = dict.fromkeys(["loss", *task.metrics], 0.0)
            for name in (policy.requested_monitor, *policy.rule.monitors):
                if isinstance(name, str) and name not in (TRAIN_LOSS, *add_val_aliases(metrics)):
                    read_score(metrics, name.removeprefix("val_"))

    def _initialize_lazy_modules(self) -> None:
        """Run one training batch, for the options that need the weights before the first step."""
        model, forward = self.task.model, self.forward
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            rng_state = RNGState(self.device, self.train.generators)
            with rng_state.fork_with_fixed_seed():
                batch = move_to_device(next(iter(self.train.get_evaluation_batches())), self.device)
            self.train.close()
            with torch.no_grad(), eval_mode(model):
                forward.compute_output(model, forward.prepare_batch(batch))

    def close(self) -> None:
        """Make the stopper, which the user may keep, release the model and the optimizers."""
        for feature in filter(None, (self.averaging, self.plateau)):
            feature.unbind()
        self.controller.store.frozen_filter.unbind()

    def evaluate(self, split: str) -> dict[str, Any] | None:
        """Return the metrics of the model's current weights, without the user's handlers."""
        return evaluate_source(self.task, self.device, split, self.sources[split])

    @property
    def additive_loss_user(self) -> str | None:
        """What combines the gradients of several batches into one step, if anything does."""
        if self.task.step or not (self.options.accumulate > 1 or self.gradient_synchronizer):
            return None
        return "accumulate" if self.options.accumulate > 1 else "a distributed training step"

    def _set_up_data_parallel(self) -> GradientSynchronizer:
        # Each rank needs different dropout masks. Rank 0 keeps the data order of a single process.
        if self.options.seed is not None and distributed.get_rank() > 0:
            seed_everything(self.options.seed + distributed.get_rank())
        return GradientSynchronizer(self.task.model)

    @property
    def name(self) -> str:
        return self.task.name or self.model_name.lower()

    @property
    def model_name(self) -> str:
        """The model's class name, which for a lazy module is the one that it has once initialized."""
        model_type = type(unwrap_model(self.task.model))
        return (getattr(model_type, "cls_to_become", None) or model_type).__name__
