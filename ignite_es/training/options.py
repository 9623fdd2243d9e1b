"""The options of `fit`. The CLI flags and a run's saved settings are derived from this class."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ignite_es.errors import (
    UsageError,
    format_value,
    to_local_path,
    validate_choice,
    validate_int,
    validate_number,
)

if TYPE_CHECKING:
    import torch
    from ignite.engine import Engine

    from ignite_es.handlers.early_stopping import EarlyStopping
    from ignite_es.stopping.plateau import Plateau

PRECISIONS = ("float32", "bfloat16", "float16", "auto")


def parse_count_or_fraction(text: str) -> int | float:
    return int(text) if text.isdigit() else float(text)


def _create_option(default: Any, parse: Callable[[str], Any], help_text: str, *, fixed: bool = False) -> Any:
    """Declare an option with a CLI flag. A `fixed` option affects the result and must match on resume."""
    return field(default=default, metadata={"parse": parse, "help": help_text, "fixed": fixed})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `fit`."""

    stopping: EarlyStopping | None = field(
        default=None, metadata={"help": "by default `EarlyStopping.auto()`"}
    )
    handlers: Sequence[Callable[[Engine, Engine], object]] = field(
        default=(), metadata={"help": "functions called with `(trainer, evaluator)` before the run"}
    )
    tags: Mapping[str, str | float] = field(
        default_factory=dict, metadata={"help": "names and values to record with the settings"}
    )

    max_epochs: int = _create_option(100, int, "the maximum number of epochs")
    run_dir: str | PathLike[str] | Literal[False] | None = _create_option(
        None, str, "the run directory; by default a new one in runs/"
    )
    resume: bool = _create_option(False, bool, "continue from the last saved state, if there is one")
    same_task: bool = _create_option(False, bool, "resume even if the data or code fingerprint has changed")
    seed: int | None = _create_option(None, int, "the random seed for Python, NumPy and PyTorch", fixed=True)
    eval_every: int = _create_option(1, int, "epochs between validation checks", fixed=True)
    eval_every_steps: int | None = _create_option(
        None, int, "optimizer steps between validation checks, instead of epochs", fixed=True
    )
    eval_on_start: bool | None = _create_option(
        None, bool, "let the initial weights be the best; by default if the model has been through fit"
    )
    val_subset: int | float | None = _create_option(
        None, parse_count_or_fraction, "validate on a fixed number or fraction of the samples", fixed=True
    )
    validate_on: str | torch.device | None = _create_option(
        None, str, "validate on this device in the background, while training continues", fixed=True
    )
    accumulate: int = _create_option(1, int, "batches per optimizer step", fixed=True)
    clip_norm: float | None = _create_option(
        None, float, "clip the gradient to this maximum norm", fixed=True
    )
    average: bool | float | None = _create_option(
        None, bool, "validate and keep a moving average of the weights", fixed=True
    )
    plateau: Plateau | bool | None = _create_option(
        False, bool, "reduce the learning rate before stopping", fixed=True
    )
    refit: bool = _create_option(
        False, bool, "afterwards, retrain on training and validation data", fixed=True
    )
    device: str | torch.device | None = _create_option(
        None, str, "the training device; by default a GPU if available"
    )
    precision: str = _create_option(
        "float32",
        str,
        "float32, bfloat16, float16, or auto: bfloat16 if the hardware supports it",
        fixed=True,
    )
    channels_last: bool = _create_option(
        False, bool, "use the channels-last memory format, for faster convolutions", fixed=True
    )
    cuda_graph: bool | Literal["auto"] = _create_option(
        False, bool, "replay the training step as a CUDA graph; with auto, only where that is safe"
    )
    curves: bool = _create_option(True, bool, "plot curves.png at the end")
    verbose: bool = _create_option(True, bool, "show progress and a summary")

    @property
    def run_path(self) -> Path | None:
        """`run_dir` as a local path, or None if it is not set."""
        return to_local_path("run_dir", self.run_dir) if self.run_dir else None

    def __post_init__(self) -> None:
        validate_int("max_epochs", self.max_epochs)
        validate_int("eval_every", self.eval_every)
        validate_int("accumulate", self.accumulate)
        if self.clip_norm is not None:
            validate_number("clip_norm", self.clip_norm)
            if self.clip_norm <= 0:
                raise UsageError(f"clip_norm must be greater than 0, got {self.clip_norm!r}.")
        if self.run_dir is False and self.resume:
            raise UsageError(
                "run_dir=False saves no state, so nothing can be resumed with resume=True. Drop one of them."
            )
        if self.run_dir is True:
            raise UsageError(
                "run_dir must be a path, None for a new directory, or False to save nothing, got True."
            )
        self.run_path  # noqa: B018 - Raises if run_dir is a URL.
        if self.same_task and not (self.resume and self.run_dir):
            raise UsageError("same_task=True requires resume=True and the run_dir of the run to resume.")
        validate_choice("precision", self.precision, PRECISIONS)
        for name in ("resume", "refit", "channels_last"):
            validate_choice(name, getattr(self, name), (True, False))
        validate_choice("cuda_graph", self.cuda_graph, (True, False, "auto"))
        validate_choice("eval_on_start", self.eval_on_start, (True, False, None))
        if self.seed is not None:
            validate_int("seed", self.seed, minimum=0)
        if self.eval_every_steps is not None:
            validate_int("eval_every_steps", self.eval_every_steps)
            if self.eval_every != 1:
                raise UsageError("Pass eval_every or eval_every_steps, not both.")
        if not isinstance(self.handlers, Sequence) or not all(map(callable, self.handlers)):
            raise UsageError("handlers must be a list of functions that take (trainer, evaluator).")
        if not isinstance(self.tags, Mapping):
            raise UsageError(f"tags must be a dict of names and values, got {format_value(self.tags)}.")
        for name in self.tags:
            if not isinstance(name, str):
                raise UsageError(f"Each key of tags must be a string, got {format_value(name)}.")
