"""Reports a run's checks and its result, on the console and in its directory."""

import shlex
import sys
import warnings
from typing import Any

from ignite.engine import Engine, Events
from tqdm import tqdm

from ignite_es.errors import escape_controls
from ignite_es.handlers.engine_hooks import HandlerScope
from ignite_es.rules import Reason
from ignite_es.rules.monitor import describe_monitor, filter_scalars, format_metrics
from ignite_es.stopping.controller import StoppingController
from ignite_es.stopping.protocols import Callback, Report, Row
from ignite_es.stopping.tensorboard import TensorBoardCurves
from ignite_es.training.data.cache import find_uncacheable_reason
from ignite_es.training.data.loader_source import LoaderSource
from ignite_es.training.data.source import DataSource
from ignite_es.training.options import Options
from ignite_es.training.result import Result
from ignite_es.training.run.directory import HistoryWriter, RunDirectory
from ignite_es.training.run.formats import LEADING_SETTINGS, RESULT_FILENAME, count_checks, get_hparams
from ignite_es.training.run.inventory import CURVES_FILENAME, FIGURE_METADATA
from ignite_es.training.run.settings import Settings
from ignite_es.utils import distributed

_BAR_FORMAT = "{desc} {bar:12} {n_fmt}/{total_fmt}{postfix}"


class ProgressDisplay:
    """Replaces Ignite's `ProgressBar`, which creates a bar per epoch and syncs the loss at every step."""

    def __init__(self, trainer: Engine, hooks: HandlerScope) -> None:
        self._bar: tqdm | None = None
        is_notebook = type(sys.stdout).__module__.startswith("ipykernel.")
        if is_notebook or sys.stderr.isatty():
            # A notebook shows stderr as an error, and cannot erase a line.
            options = {"file": sys.stdout} if is_notebook else {"leave": False, "dynamic_ncols": True}
            self._bar = bar = hooks.enter_context(tqdm(bar_format=_BAR_FORMAT, **options))
            hooks.on(trainer, Events.EPOCH_STARTED, self._start_epoch)
            hooks.on(trainer, Events.ITERATION_COMPLETED, lambda: bar.update())

    def show_check(self, row: Row) -> None:
        scores = format_metrics(
            {name: value for name, value in row.items() if name.startswith(("train_loss", "val_"))}
        )
        notes = [f"wait count {row['counter']}"] * (row["counter"] > 0)
        if row["improved"]:
            notes = ["best, but within min_delta" if notes else "best"]
        line = ", ".join([scores, *notes])
        if self._bar is None:
            print(f"epoch {row['epoch']}, step {row['step']}: {line}", flush=True)
        else:
            self._bar.set_postfix_str(line, refresh=False)

    def _start_epoch(self, trainer: Engine) -> None:
        assert self._bar is not None
        self._bar.set_description_str(
            f"epoch {trainer.state.epoch}/{trainer.state.max_epochs}", refresh=False
        )
        self._bar.total = trainer.state.epoch_length
        self._bar.reset()


def format_stop_summary(result: Result) -> str:
    return f"Stopped at epoch {result.stopped_epoch} ({result.reason}): {result.why}."


def format_summary(result: Result) -> str:
    lines = [f"{format_stop_summary(result)} Trained for {result.train_seconds:.1f} s."]
    if result.best_check is None:
        lines.append("There is no best check: no eligible check had a finite score.")
    else:
        best = f"epoch {result.best_epoch}, {describe_monitor(result.monitor)} {result.best_score:.5g}"
        beat_average = (
            result.best_check and result.best_weights == "raw" and "average_horizon" in result.history[-1]
        )
        weights_description = (
            "the last raw weights, which beat every average"
            if beat_average
            else f"{result.best_weights} weights"
        )
        lines.append(f"Best: {best} ({weights_description})")
        lines += [f"Test: {format_metrics(result.test)}"] if result.test else []
        lines += [f"Test failed: {result.test_error}"] if result.test_error else []
    lines += [f"CUDA graph: {result.cuda_graph}."] if result.cuda_graph else []
    if result.run_dir is None:
        return "\n".join(map(escape_controls, lines))
    if result.best_path:
        lines.append(f"Best weights: {result.run_dir / result.best_path.name}")
    if refit := result.refit:
        test = f"; test: {format_metrics(refit.test)}" if refit.test else ""
        lines.append(
            f"Refit for {refit.epochs:.4g} epochs, not validated: {result.run_dir / refit.checkpoint}{test}"
        )
    lines.append(f"Curves: tensorboard --logdir {shlex.quote(str(result.run_dir))}")
    return "\n".join(map(escape_controls, lines))


class RunLogger:
    """Logging starts with training or, when overwriting another run, at the first best check."""

    def __init__(self, run_directory: RunDirectory, settings: Settings, options: Options) -> None:
        self.run_directory, self._settings, self._options = run_directory, settings, options
        self._history_writer: HistoryWriter | None = None

    def attach(
        self, trainer: Engine, controller: StoppingController, hooks: HandlerScope, history: list[Row]
    ) -> None:
        self._store, self._history = controller.store, history
        if not self.run_directory.is_overwrite_pending:
            hooks.on(trainer, Events.STARTED, self._open_logs)

    def add_check(self, row: Row) -> None:
        """Log a check. `row` must be the last row of the history."""
        # Flush, so that from check 2 on, a history without a checkpoint means that it was lost.
        if row["check"] == 2 and not self.run_directory.last_checkpoint_path.exists():
            self._store.files.writer.flush()
        if self._history_writer:
            self._history_writer.append(self._history)
            self._tensorboard.add_check(row)
        elif row["improved"]:
            self._store.files.writer.flush()
            self._open_logs()

    def finish(self, result: Result) -> None:
        if not self._history_writer:
            return
        self.run_directory.write_json(RESULT_FILENAME, result.to_dict())
        final_metrics = {"best_score": result.best_score, "best_epoch": result.best_epoch}
        final_metrics |= {"stopped_epoch": result.stopped_epoch, "train_seconds": result.train_seconds}
        final_metrics |= {f"test_{name}": value for name, value in filter_scalars(result.test or {}).items()}
        available_metrics = {name: value for name, value in final_metrics.items() if value is not None}
        if result.best_check is not None:
            best_row = next((row for row in self._history if row["check"] == result.best_check), None)
            self._tensorboard.add_best(
                best_row or self._history[-1], result.best_epoch or 0, result.val or {}, result.test or {}
            )
        self._tensorboard.add_ending(format_stop_summary(result), available_metrics, result.reason)
        if self._options.curves and self._history and result.reason not in (Reason.INTERRUPTED, Reason.ERROR):
            self._save_plot(result)

    def _open_logs(self) -> None:
        # Both logs are rebuilt from the saved history, so that no point is missing or duplicated.
        axis = "step" if self._options.eval_every_steps else "epoch"
        leading_names = {*LEADING_SETTINGS, *self._settings["tags"]}
        hparams = {  # TensorBoard sorts them by name, and shows five.
            name if name.removeprefix("tag_") in leading_names else f"~{name}": value
            for name, value in get_hparams(self._settings).items()
        }
        self._tensorboard = TensorBoardCurves(self.run_directory / "", hparams, axis)
        self._tensorboard.monitor = self._settings["monitor"] or "loss"
        self._history_writer = self.run_directory.initialize_files(self._history, self._tensorboard.path.name)
        for row in self._history:
            self._tensorboard.add_check(row)

    def _save_plot(self, result: Result) -> None:
        from ignite_es.utils.plotting import RunCurves, draw_curves  # matplotlib is slow to import.

        path = self.run_directory / CURVES_FILENAME
        if not self.run_directory.files.is_replaceable(path):
            message = f"{path} was not recognized as this run's file, so the curves are not drawn. Move it."
            warnings.warn(message, stacklevel=2)
            return
        figure = draw_curves([RunCurves(self._settings["task"], self._history, result.to_dict())])
        options: dict[str, Any] = {
            "metadata": FIGURE_METADATA,
            "pil_kwargs": {"compress_level": 1},
        }
        self.run_directory.files.write(path, lambda file: figure.savefig(file, format="png", **options))


class RunReporter(Callback):
    """Every rank records the history. Rank 0 also prints it and writes it to `run_logger`, if set.

    Args:
        history: That of a resumed run, or `None`.
    """

    def __init__(self, history: list[Row] | None, verbose: bool, run_logger: RunLogger | None = None) -> None:
        self.history, self._is_resumed = history or [], history is not None
        self._is_verbose = verbose and distributed.get_rank() == 0
        self._run_logger = run_logger if distributed.get_rank() == 0 else None
        self._display: ProgressDisplay | None = None

    def attach(
        self, trainer: Engine, controller: StoppingController, hooks: HandlerScope, resume: bool
    ) -> None:
        controller.add_callback(self)
        self._controller = controller
        if self._run_logger:
            self._run_logger.attach(trainer, controller, hooks, self.history)
        if self._is_verbose:
            self._display = ProgressDisplay(trainer, hooks)
            if resume and self._run_logger:
                path = escape_controls(str(self._run_logger.run_directory.path))
                new_run_message = f"There is no saved state to resume, so a new run starts in {path}."
                print(
                    f"Resuming {path} after check {count_checks(self.history)}."
                    if self._is_resumed
                    else new_run_message
                )

    def on_check_end(self, report: Report) -> None:
        self.history.append(row := self._controller.history[-1])
        if self._run_logger:
            self._run_logger.add_check(row)
        if self._display:
            self._display.show_check(row)

    def finish(self, result: Result) -> None:
        if self._run_logger:
            self._run_logger.finish(result)
        if self._is_verbose and result.reason is not Reason.ERROR:
            print(format_summary(result), flush=True)

    def report_slow_data_loading(self, loading_fraction: float, source: DataSource) -> None:
        if self._is_verbose and loading_fraction > 0.5 and isinstance(source, LoaderSource):
            suggestion = (
                "a DataLoader with more workers" if find_uncacheable_reason(source) else "Task(cache=True)"
            )
            print(f"Data loading took {loading_fraction:.0%} of the time. Try {suggestion}.", flush=True)
