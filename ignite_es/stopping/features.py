"""The averaging and the plateaus of a run: adding them, resetting them, and their saved states."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from ignite_es.errors import UsageError
from ignite_es.rules import Rule
from ignite_es.rules.redaction import format_rule
from ignite_es.stopping.averaging import WeightAveraging
from ignite_es.stopping.plateau import Plateau
from ignite_es.stopping.protocols import HostAdapter


class Features:
    """The features in use. The configured ones, from the stopper's arguments, are added for every host."""

    def __init__(self, averaging: WeightAveraging | None = None, plateau: Plateau | None = None) -> None:
        self.configured_averaging, self.configured_plateau = averaging, plateau
        self.averaging: WeightAveraging | None = None
        self.plateaus: list[Plateau] = []
        #: Loaded states whose features have not been added yet.
        self._pending_states: dict[str, Any] = {}

    @property
    def has_rollback(self) -> bool:
        return any(plateau.rewind for plateau in self.plateaus)

    def clear(self) -> None:
        self.averaging, self.plateaus = None, []

    def add_averaging(self, averaging: WeightAveraging, adapter: HostAdapter, is_new_run: bool) -> None:
        if adapter.model is None:
            raise UsageError("Weight averaging needs the stopper to be attached with a model.")
        if not (adapter.optimizers or adapter.reports_steps):
            raise UsageError("Weight averaging follows the optimizer: call stopper.watch(model, optimizer).")
        if is_new_run and not averaging.is_loaded:
            averaging.reset()
        averaging.bind(adapter.model)
        self.averaging = averaging
        self._load_pending_states()

    def add_plateau(
        self,
        plateau: Plateau,
        optimizers: Sequence[Optimizer],
        adapter: HostAdapter,
        rule: Rule,
        is_new_run: bool,
    ) -> None:
        """Add a plateau, or replace the one that has any of the same optimizers."""
        if is_new_run and not plateau.is_loaded:
            plateau.reset()
        plateau.bind(optimizers)
        if plateau.patience is None and not rule.is_deferrable:
            raise UsageError(f"{format_rule(rule)} does not detect a plateau, so pass Plateau(patience=...).")
        if plateau.rewind and adapter.model is None:
            raise UsageError("Plateau(rewind=True) needs the stopper to be attached with a model.")
        overlaps = (not set(optimizers).isdisjoint(other.optimizers) for other in self.plateaus)
        index = next((index for index, overlap in enumerate(overlaps) if overlap), len(self.plateaus))
        self.plateaus[index : index + 1] = [plateau]
        self._load_pending_states()

    def reset(self, keep_loaded: bool) -> None:
        """Configured features that are not in use are reset when they are added."""
        self._pending_states, features = {}, self._get_by_name().values()
        for feature in (*features, self.configured_averaging, self.configured_plateau):
            if feature and not keep_loaded:
                feature.is_loaded = False
        for feature in features:
            if not feature.is_loaded:
                feature.reset()

    def start(self) -> None:
        self._pending_states = {}
        for feature in self._get_by_name().values():
            feature.is_loaded = False
            feature.start()

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's shards."""
        return {
            name: item.get_local_state() for name, item in self._get_by_name().items()
        } | self._pending_states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        self._pending_states = dict(states)
        self._load_pending_states()

    def _get_by_name(self) -> dict[str, WeightAveraging | Plateau]:
        features: dict[str, WeightAveraging | Plateau] = {}
        if self.averaging:
            features["averaging"] = self.averaging
        for number, plateau in enumerate(self.plateaus, 1):
            features["plateau" if number == 1 else f"plateau_{number}"] = plateau
        return features

    def _load_pending_states(self) -> None:
        for name, feature in self._get_by_name().items():
            if name in self._pending_states:
                feature.load_state_dict(self._pending_states.pop(name))
