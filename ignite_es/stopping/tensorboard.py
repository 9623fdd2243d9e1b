"""The stopper's curves in TensorBoard."""

import itertools
import math
import re
import textwrap
import time
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.api_pb2 import STATUS_FAILURE, STATUS_SUCCESS
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData, SessionEndInfo
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from ignite_es.errors import to_local_path
from ignite_es.rules import Reason
from ignite_es.rules.monitor import filter_scalars, find_total_losses
from ignite_es.stopping.controller import Phase, StoppingController
from ignite_es.stopping.lr_schedule import get_lr_metric
from ignite_es.stopping.optimizers import Optimizers, to_optimizer_list
from ignite_es.stopping.protocols import Callback, Report, Row, get_controller
from ignite_es.weights.best import BestMetadata

TEXT_WIDTH = 80
_SPLITS = {"train": "train", "val": "validation"}


class TensorBoardCurves(Callback):
    """Logs each check, why the run stopped, and its settings under HParams.

    It appends one record for each check, synchronously. Ignite's `TensorboardLogger` queues one for each
    number on a thread, which is slower, loses points on a kill and cannot report a full disk.

    Args:
        log_dir: The directory for the event file. If it has another run's, a subdirectory `run_2` is used.
        settings: The values that HParams shows.
        axis: `"epoch"`, or `"step"` where validation is more frequent.

    Example:
        >>> import os, tempfile, torch
        >>> from ignite_es import EarlyStopping
        >>> stopper = EarlyStopping().watch(torch.nn.Linear(4, 1))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     curves = TensorBoardCurves(directory).attach(stopper)
        ...     stopper({"loss": 0.5}), len(os.listdir(directory))
        (False, 1)
    """

    def __init__(
        self, log_dir: str | PathLike[str], settings: Mapping[str, Any] | None = None, axis: str = "epoch"
    ) -> None:
        self._directory = to_local_path("log_dir", log_dir).resolve()
        self._settings, self._axis, self._step = settings or {}, axis, 0
        #: The name of the stopper's score. Scores of different metrics do not share a chart.
        self.monitor = "loss"
        self._has_layout = self._has_own_files = self._is_directory_selected = False
        self._open_file(self._directory)

    def attach(self, stopper: object, optimizer: Optimizers = None) -> Self:
        """Log the loop that `stopper` watches or is attached to, by default with its optimizer's `lr`."""
        self._controller: StoppingController = get_controller(stopper)
        self._optimizers = to_optimizer_list(optimizer)
        if not self._controller.store.process_group.is_rank_zero:
            self._controller.add_callback(Callback())  # This still verifies that the stopper is attached.
            return self
        self._controller.add_callback(self)
        if self._controller.phase is Phase.RUNNING:
            self.on_train_start()
        return self

    def __eq__(self, other: object) -> bool:
        """Two loggers of one run in one directory would write every point twice."""
        return isinstance(other, TensorBoardCurves) and other._directory == self._directory

    def __hash__(self) -> int:
        return hash(self._directory)

    def on_train_start(self) -> None:
        """Reserve a file name, so that a checkpoint from before the first check identifies the run too."""
        self._has_own_files = bool(self._controller.event_files)
        self._open_file(self._directory)
        self._controller.event_files.append(self.path.name)
        self._is_directory_selected = False

    def on_check_end(self, report: Report) -> None:
        self._select_directory(is_resumed=report.check > 1)
        self.monitor = report.monitor
        self.add_check(report.row() | get_lr_metric(self._optimizers or self._controller.adapter.optimizers))

    def on_loop_end(self, best: BestMetadata | None) -> None:
        self._select_directory(is_resumed=self._controller.check_count > 0)
        if best and (rows := [row for row in self._controller.history if row["check"] == best.check]):
            self._step = int(self._controller.history[-1][self._axis])
            self.add_best(rows[0], best.epoch, best.metrics or {"score": best.score}, {})

    def on_train_end(self, reason: Reason, best: BestMetadata | None) -> None:
        self.on_loop_end(best)
        score = f", with the score {best.score:.6g}" if best else ""
        message = self._controller.format_stop_message(reason)
        self.add_ending(f"{reason}: {message}; the best epoch is {best and best.epoch}{score}", {}, reason)

    def add_check(self, row: Row) -> None:
        self._step = int(row[self._axis])
        values = {
            _get_tag(self._qualify_score(name)): value
            for name, value in row.items()
            if name not in ("check", "epoch", "step") and (row["check"] or not math.isnan(value))
        }
        # Check 0 has no training metrics for the layout.
        needs_layout = row["check"] == 1 or (row["check"] and not self._has_layout)
        layout = [_create_layout(list(values))] if needs_layout else []
        self._write(*layout, _create_scalars(values), purge=not self._has_layout)
        self._has_layout = True

    def add_best(self, row: Row, epoch: int, val: Mapping[str, Any], test: Mapping[str, Any]) -> None:
        """Draw the kept weights' metrics as lines from their check on. HParams sorts these tags first."""
        values: dict[str, float] = {"Best/weights_epoch": epoch}
        for split, metrics in (("val", val), ("test", test)):
            scalars = filter_scalars(metrics).items()
            values |= {f"Best/{split}_{name.removeprefix('val_')}": value for name, value in scalars}
        self._write_line(values, int(row[self._axis]))

    def add_ending(self, text: str, metrics: Mapping[str, float], reason: Reason) -> None:
        # Indented, so that Markdown shows users' names and errors literally.
        literal = "\n".join(f"    {line}" for line in textwrap.wrap(text, TEXT_WIDTH))
        self._write_line({f"final/{self._qualify_score(name)}": value for name, value in metrics.items()}, 0)
        self._write(summary.text("stopping/reason", literal), _create_session_end(reason))

    def _write_line(self, values: Mapping[str, float], first_step: int) -> None:
        """A chart does not show a single point well."""
        for step in (first_step, max(self._step, first_step + 1)) if values else ():
            self._write(_create_scalars(values), step=step)

    def _qualify_score(self, name: str) -> str:
        is_loss = self.monitor == "score" or bool(find_total_losses((self.monitor,)))
        return f"{name}_{self.monitor}" if name in ("score", "best_score") and not is_loss else name

    def _open_file(self, directory: Path) -> None:
        self.path = directory / f"events.out.tfevents.{time.time():.6f}.ignite_es"
        self._has_layout = False

    def _select_directory(self, is_resumed: bool) -> None:
        if not self._is_directory_selected and (self._has_own_files or not is_resumed):
            self.path = (
                self._find_directory() / self.path.name
            )  # Older states list no files, and keep `log_dir`.
        self._is_directory_selected = True

    def _find_directory(self) -> Path:
        """Return the directory with this run's events, or else the first one that has no other run's."""
        own_names = self._controller.event_files
        directories = [self._directory, *self._directory.glob("run_*")]
        if found := [path for path in directories if any((path / name).exists() for name in own_names)]:
            return found[0]
        numbered = (self._directory / f"run_{number}" for number in itertools.count(2))
        candidates = itertools.chain([self._directory], numbered)
        return next(path for path in candidates if not any(path.glob("events.out.tfevents.*.ignite_es")))

    def _write(self, *summaries: Summary, purge: bool = False, step: int | None = None) -> None:
        """With `purge`, TensorBoard discards the points from this step on that an interrupted run wrote."""
        now, events, step = time.time(), [], self._step if step is None else step
        if is_new_file := not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
        if purge:
            events.append(Event(wall_time=now, step=step, session_log=SessionLog(status=SessionLog.START)))
        if is_new_file:
            # There is no experiment record: TensorBoard would take the columns of all runs from one.
            hparams = {name: _to_hparam(value) for name, value in self._settings.items()}
            events.append(Event(wall_time=now, summary=summary.hparams(hparams, {})[1]))
        events += [Event(wall_time=now, step=step, summary=item) for item in summaries if item.value]
        with self.path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def _get_tag(column: str) -> str:
    split, _, metric = column.partition("_")
    if split in _SPLITS:
        return f"{metric}/{_SPLITS[split]}"
    return "learning_rate" if column == "lr" else f"stopping/{column}"


def _create_scalars(values: Mapping[str, float]) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])


def _create_layout(tags: list[str]) -> Summary:
    def create_chart(*members: str) -> list[Any]:
        return ["Multiline", [f"^{re.escape(tag)}$" for tag in members]]

    metrics = [tag.removesuffix("/validation") for tag in tags if tag.endswith("/validation")]
    charts = {name: create_chart(f"{name}/validation", f"Best/val_{name}") for name in metrics}
    # TensorBoard has one color for each run, so a band sets training apart from validation.
    overlays = {
        name: ["Margin", [f"{name}/validation", f"{name}/train", f"{name}/validation"]]
        for name in metrics
        if f"{name}/train" in tags
    }
    return summary.custom_scalars(
        {
            "Validation: the flat line starts at the best check": charts
            or {"score": create_chart("stopping/score", "Best/val_score")},
            "Validation (line) and training (the band's other edge)": overlays,
        }
    )


def _create_session_end(reason: Reason) -> Summary:
    has_failed = reason in (Reason.ERROR, Reason.INTERRUPTED, Reason.NONFINITE)
    end = SessionEndInfo(status=STATUS_FAILURE if has_failed else STATUS_SUCCESS)
    ending = summary.hparams({}, {})[2]
    ending.value[0].metadata.plugin_data.content = HParamsPluginData(session_end_info=end).SerializeToString()
    return ending


def _to_hparam(value: Any) -> bool | int | float | str:
    return value if isinstance(value, bool | int | float | str) else str(value)
