"""A task factory combined with a preset's options."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ignite_es.rules.auto import AUTO_HORIZON, Auto

if TYPE_CHECKING:
    from ignite_es.training.task import Task


@dataclass(frozen=True)
class Recipe:
    """`task()` builds the task. `stopping` holds arguments of `EarlyStopping`, `options` those of `fit`."""

    task: Callable[..., Task]
    stopping: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def with_auto_stopping(self, rule_monitor: str | None = None) -> Recipe:
        """Return a copy with the rule and averaging of `EarlyStopping.auto`, as overridable options."""
        stopping = self.stopping | {"rule": Auto(monitor=rule_monitor)}
        average = self.options.get("average", True) and AUTO_HORIZON
        return Recipe(self.task, stopping, self.options | {"average": average})


def create_tuned_recipe(task: Callable[..., Task], **options: Any) -> Recipe:
    """Return a recipe that stops on the loss, which is smoother, and saves the most accurate weights."""
    return Recipe(task, {"monitor": "accuracy"}, options).with_auto_stopping("loss")
