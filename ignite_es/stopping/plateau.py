"""Learning-rate reduction before stopping."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any, Self, TypedDict

import torch
from torch.optim import Optimizer

from ignite_es.errors import UsageError, format_value, validate_int, validate_number
from ignite_es.rules import StoppingPolicy
from ignite_es.stopping.optimizers import Optimizers, to_optimizer_list
from ignite_es.stopping.protocols import get_controller
from ignite_es.weights.tensors import copy_to_cpu, gather_full_state, shard_like


class PlateauState(TypedDict):
    cut_at: list[int]  # The step of each reduction.
    best_optimizer: list[dict[Any, Any]] | None  # With `rewind`: each optimizer's state at the best check.


@dataclass
class Plateau:
    """Reduces the learning rate where the stopper would stop, and lets it stop after the last reduction.

    Each reduction resets the count of non-improving checks. `Target`, `Diverged`, `TimeLimit` and a
    non-finite score still stop the run at once. In a plain loop, step a scheduler inside `uncut`.

    Args:
        cuts: The number of reductions.
        factor: What each reduction multiplies the learning rate by.
        patience: Reduce after this many non-improving checks, if that is sooner.
        rewind: Whether a reduction also restores the best weights and their optimizer state.

    Example:
        >>> import torch
        >>> from ignite_es import EarlyStopping
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), 1.0)
        >>> stopper = EarlyStopping(patience=1, plateau=Plateau(cuts=1)).watch(model, optimizer)
        >>> stopper(0.5), stopper(0.6), optimizer.param_groups[0]["lr"], stopper(0.6)
        (False, False, 0.1, True)
    """

    cuts: int = 2
    factor: float = 0.1
    patience: int | None = None
    rewind: bool = False

    def __post_init__(self) -> None:
        validate_int("Plateau's cuts", self.cuts)
        validate_number("Plateau's factor", self.factor)
        if not 0 < self.factor < 1:
            raise UsageError(f"Plateau's factor must be above 0 and below 1, got {self.factor!r}.")
        if self.patience is not None:
            validate_int("Plateau's patience", self.patience)
        self.reduction_steps: list[int] = []
        self.optimizers: Sequence[Optimizer] = ()
        #: Whether a state was loaded for the run that starts next.
        self.is_loaded = False
        self._best_states: list[dict[Any, Any]] | None = None
        self._expected_lrs: list[float] | None = None
        self._is_unreduced = False

    def attach(self, stopper: object, optimizer: Optimizers = None) -> Self:
        """Work on the loop that `stopper` watches or is attached to, by default with its optimizers."""
        get_controller(stopper).add_plateau(self, to_optimizer_list(optimizer))
        return self

    @contextmanager
    def uncut(self) -> Iterator[None]:
        """Show a scheduler the learning rates without the reductions, then reduce what it has set."""
        if self._is_unreduced:
            yield
            return
        scale, self._is_unreduced = self.factor ** len(self.reduction_steps), True
        self._scale_lrs(1 / scale)
        try:
            yield
        finally:
            self._scale_lrs(scale)
            self._expected_lrs, self._is_unreduced = self._expected_lrs and self._get_lrs(), False

    def bind(self, optimizers: Sequence[Optimizer]) -> None:
        if self.optimizers and optimizers != self.optimizers and not self.is_loaded:
            self._best_states = self._expected_lrs = None
        self.optimizers = optimizers
        if not optimizers:
            raise UsageError("A plateau needs the optimizer: pass optimizer= to watch or attach.")
        if not self._get_groups():
            raise UsageError("This optimizer has no learning rate for a plateau to reduce.")

    def unbind(self) -> None:
        """Drop the references to the optimizers and their parameters."""
        self.optimizers, self._best_states, self._expected_lrs = [], None, None

    def reset(self) -> None:
        if self._get_lrs() == self._expected_lrs:  # Otherwise the user has set new learning rates.
            self.undo_reductions()
        self.reduction_steps, self._best_states, self._expected_lrs = [], None, None

    def start(self) -> None:
        self._expected_lrs = None

    @property
    def has_reductions_left(self) -> bool:
        return len(self.reduction_steps) < self.cuts

    def should_reduce_lr(self, policy: StoppingPolicy) -> bool:
        is_patience_exceeded = self.patience is not None and policy.counter >= self.patience
        return self.has_reductions_left and (is_patience_exceeded or policy.get_stop_reason() is not None)

    def reduce_lr(self, step: int) -> None:
        self.reduction_steps.append(step)
        self._scale_lrs(self.factor)
        self._expected_lrs = self._get_lrs()

    def undo_reductions(self) -> None:
        if self.reduction_steps:
            self._scale_lrs(self.factor ** -len(self.reduction_steps))
            for group in self._get_groups():
                if isinstance(group["lr"], float):  # Remove the rounding error, so that 0.03 is 0.03 again.
                    group["lr"] = float(f"{group['lr']:.15g}")
        self._expected_lrs = None

    def verify_lrs(self) -> None:
        """Raise if the learning rates have changed outside `uncut`, which could undo a reduction."""
        expected, self._expected_lrs = self._expected_lrs, self._get_lrs()
        if expected is not None and self._expected_lrs[: len(expected)] != expected:
            raise UsageError(
                "Other code changes the learning rate, and could undo the plateau's reductions. Create "
                "`plateau = Plateau()`, pass it as plateau=plateau, and change the learning rate inside "
                "`with plateau.uncut():`."
            )

    @property
    def can_roll_back(self) -> bool:
        return self._best_states is not None

    def save_optimizer_states(self) -> None:
        if self.rewind:
            self._best_states = None  # Release the old copy first, to limit peak memory.
            self._best_states = [copy_to_cpu(item.state_dict()["state"]) for item in self.optimizers]

    @torch.inference_mode(False)  # The user may validate in that mode, and training needs normal tensors.
    def restore_optimizer_states(self) -> None:
        for optimizer, states in zip(self.optimizers, copy_to_cpu(self._best_states or []), strict=False):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for index, state in states.items():
                if isinstance(index, int) and isinstance(state, dict):
                    state.update({key: shard_like(value, parameters[index]) for key, value in state.items()})
            # The current parameter groups are kept, since the saved ones would undo the reduction.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states})

    def get_local_state(self) -> PlateauState:
        return PlateauState(cut_at=list(self.reduction_steps), best_optimizer=self._best_states)

    def state_dict(self) -> PlateauState:
        return gather_full_state(self.get_local_state())

    def load_state_dict(self, state: PlateauState) -> None:
        states: Any = state["best_optimizer"]  # Format 1 has a single state, not a list.
        self._best_states = [states] if isinstance(states, dict) else states
        self.reduction_steps, self.is_loaded = list(state["cut_at"]), True

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has only the settings. The stopper's copy carries the state."""
        return type(self), astuple(self)

    def _get_groups(self) -> list[dict[str, Any]]:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return [group for group in groups if group.get("lr") is not None]

    def _get_lrs(self) -> list[float]:
        return [float(group["lr"]) for group in self._get_groups()]

    def _scale_lrs(self, factor: float) -> None:
        tensors = set()  # Groups may share a tensor, and a compiled step keeps a reference to it.
        for group in self._get_groups():
            if isinstance(group["lr"], torch.Tensor):
                tensors.add(group["lr"])
            else:
                group["lr"] *= factor
        for tensor in tensors:
            tensor.mul_(factor)


def create_plateau(option: Plateau | bool | None) -> Plateau | None:
    if not isinstance(option, Plateau | bool | None):
        raise UsageError(f"plateau must be True or an ignite_es.Plateau, got {format_value(option)}.")
    return Plateau() if option is True else option or None
