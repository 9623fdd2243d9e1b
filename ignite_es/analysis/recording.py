"""Records a run without early stopping, with the data needed to replay any rule on it."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ignite.engine import Engine

from ignite_es.errors import ResumeMismatchError, UsageError
from ignite_es.handlers.early_stopping import EarlyStopping
from ignite_es.handlers.events import StoppingEvents
from ignite_es.rules import Reason
from ignite_es.rules.monitor import TRAIN_LOSS, filter_scalars
from ignite_es.stopping.lr_schedule import get_schedule_metrics
from ignite_es.stopping.protocols import get_controller
from ignite_es.training.data.source import DataSource
from ignite_es.training.data.splits import DataSplits
from ignite_es.training.evaluation.evaluator import evaluate_source
from ignite_es.training.fit import fit
from ignite_es.training.records import get_model_record
from ignite_es.training.run.checkpoint import CHECKPOINT_EVENTS
from ignite_es.training.task import Task, build_task
from ignite_es.utils import atomic_io
from ignite_es.utils.atomic_io import OwnedFiles
from ignite_es.weights.digests import compute_digest

CheckRecord = dict[str, Any]
_FIRST_LINE_PREFIX = '[1, {"epoch": '


def record_run(
    task: Callable[[], Task], run_dir: Path, stopping: Mapping[str, Any], options: Mapping[str, Any]
) -> list[CheckRecord]:
    """Train or resume up to the epoch limit, and return a record of each check.

    A record has the `epoch`, `step`, `seconds`, `budget` and `val` metrics, and `test` metrics for a new
    best. With averaging, and at the last check, `raw` has the `val` and `test` metrics of the raw weights.
    """
    recorder = _Recorder(task, EarlyStopping(None, **stopping), run_dir / "checks.jsonl", options)
    # A tag makes the limit immutable: a resumed run cannot lower it, and Trend's budget depends on it.
    tags = {**options.get("tags", {}), "epochs_compared": options.get("max_epochs", "default")}
    handlers = [*options.get("handlers", ()), recorder.attach]
    fit_options = {**options, "tags": tags, "handlers": handlers, "run_dir": run_dir, "resume": True}
    fit_options["eval_on_start"] = False
    result = fit(recorder.build_task, recorder.stopper, **{"curves": False, "verbose": False, **fit_options})
    if result.reason is Reason.INTERRUPTED:
        raise KeyboardInterrupt
    if len(recorder.records) < len(result.history):
        raise _create_damaged_file_error(run_dir / "checks.jsonl")
    return recorder.records[: len(result.history)]


class _Recorder:
    def __init__(
        self, task: Callable[[], Task], stopper: EarlyStopping, path: Path, options: Mapping[str, Any]
    ) -> None:
        self.stopper, self._task_factory, self._path, self._options = stopper, task, path, options
        self.records: list[CheckRecord] = []
        self._has_unsaved_record = False
        self._files = OwnedFiles()

    def build_task(self) -> Task:
        self._task = build_task(self._task_factory)
        return self._task

    def attach(self, trainer: Engine, _: Engine) -> None:
        self.records = _read_records(self._path)
        # Rewrite the file, to drop a last line that a killed process left truncated.
        lines = "".join(map(_format_line, self.records, itertools.count(1)))
        self._files.adopt(self._path)
        self._files.write(self._path, lambda file: file.write(lines.encode()))
        self._device = next(self._task.model.parameters()).device
        self._splits = DataSplits(self._task, self._device, get_model_record(self._task.model).split_seed)
        self._require_same_test_data()
        trainer.add_event_handler(StoppingEvents.CHECKED, self._record_check)
        # At these events the raw weights are restored, and the checkpoint is not yet saved.
        trainer.add_event_handler(CHECKPOINT_EVENTS, self._save_pending_record)
        trainer.add_event_handler(StoppingEvents.FINISHING, self._save_final_record)

    def _record_check(self) -> None:
        report = self.stopper.report
        assert report is not None
        val = {**report.metrics, TRAIN_LOSS: report.training.get(TRAIN_LOSS, math.nan)}
        val = get_schedule_metrics(self._task.optimizers, report.check / (report.budget or math.inf)) | val
        record = {
            "epoch": report.epoch,
            "step": report.step,
            "seconds": report.seconds,
            "budget": report.budget,
        }
        with self._pause_timer():
            test = self._evaluate("test", self._splits.test) if report.improved else None
        self.records[report.check - 1 :] = [
            record | {"val": val, "test": test, "test_data": self._test_digest}
        ]
        self._has_unsaved_record = True

    def _evaluate(self, split: str, source: DataSource | None) -> dict[str, float] | None:
        metrics = evaluate_source(self._task, self._device, split, source)
        return metrics and filter_scalars(metrics)

    def _save_pending_record(self) -> None:
        if self._has_unsaved_record:
            self._save_record(include_raw=self._options.get("average", False))

    def _save_final_record(self) -> None:
        self._save_record(include_raw=True)

    def _save_record(self, include_raw: bool) -> None:
        check = get_controller(self.stopper).check_count
        with self._pause_timer():
            if include_raw:
                val = self._splits.select_subset(self._splits.val, self._options.get("val_subset"))
                raw = {
                    "val": self._evaluate("val", val),
                    "test": self._evaluate("test", self._splits.test),
                }
                self.records[check - 1]["raw"] = raw
            self._files.append(self._path, _format_line(self.records[check - 1], check).encode())
            atomic_io.sync_to_disk(self._path)
        self._has_unsaved_record = False

    def _require_same_test_data(self) -> None:
        """The run's fingerprint excludes the test data, but the records contain test scores."""
        fingerprint = self._splits.test.compute_fingerprint() if self._splits.test else {}
        self._test_digest = compute_digest([fingerprint.get("values"), fingerprint.get("samples")])
        has_changed = any(
            record.get("test_data", self._test_digest) != self._test_digest for record in self.records
        )
        if has_changed and not self._options.get("same_task"):
            raise ResumeMismatchError(
                f"{self._path.parent} has scores for different test data. Use another directory."
            )

    @contextmanager
    def _pause_timer(self) -> Iterator[None]:
        timer = get_controller(self.stopper).timer
        timer.update()
        yield
        timer.discard_interval()


def _format_line(record: CheckRecord, check: int) -> str:
    return json.dumps([check, record]) + "\n"


def _read_records(path: Path) -> list[CheckRecord]:
    """Read the records. A line replaces any earlier record of the same check and of all later checks."""
    legacy_path = path.with_suffix(".json")  # Format 1 has a single JSON document.
    records: list[CheckRecord] = []
    try:
        if not path.exists():
            return json.loads(legacy_path.read_bytes()) if legacy_path.exists() else []
        text = path.read_text(encoding="utf-8")
        if not _FIRST_LINE_PREFIX.startswith(text[: len(_FIRST_LINE_PREFIX)]):
            raise ValueError("The file was not written by compare.")
        for line in text.split("\n")[:-1]:
            check, record = json.loads(line)
            records[check - 1 :] = [record]
    except (ValueError, TypeError):
        raise _create_damaged_file_error(path) from None
    return records


def _create_damaged_file_error(path: Path) -> UsageError:
    return UsageError(
        f"The records in {path} are damaged or were not written by compare. "
        f"Move {path.parent} to retrain its seed."
    )
