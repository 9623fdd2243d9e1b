"""Plots of the curves of saved runs."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from matplotlib.figure import Figure

from ignite_es.errors import UsageError, to_local_path
from ignite_es.training.run.formats import RESULT_FILENAME, read_history, read_record
from ignite_es.utils.plotting import COLORS, RunCurves, draw_curves, save_figure


def plot(
    runs: Sequence[str | PathLike[str]],
    path: str | PathLike[str] | None = None,
    metrics: Sequence[str] = (),
    labels: Sequence[str] = (),
) -> Figure:
    """Plot the run directories in `runs`, finished or not, and save the figure to `path` if it is set."""
    run_dirs = [to_local_path("A run directory", run) for run in runs]
    if not 0 < len(run_dirs) <= len(COLORS):
        raise UsageError(
            f"A figure supports 1 to {len(COLORS)} runs, got {len(run_dirs)}. Use TensorBoard for more."
        )
    if labels and len(labels) != len(run_dirs):
        raise UsageError(
            f"labels must have one label per run, got {len(labels)} labels for {len(run_dirs)} runs."
        )
    labels = labels or ["/".join(run_dir.resolve().parts[-2:]) for run_dir in run_dirs]
    figure = draw_curves(
        [_read_run_curves(run_dir, label) for run_dir, label in zip(run_dirs, labels, strict=True)], metrics
    )
    if path is not None:
        save_figure(figure, path)
    return figure


def _read_run_curves(run_dir: Path, label: str) -> RunCurves:
    if not (history := read_history(run_dir)):
        raise UsageError(f"{run_dir} has no checks yet. Plot it after its first validation.")
    result = read_record(run_dir, RESULT_FILENAME) if (run_dir / RESULT_FILENAME).exists() else {}
    read_history(
        run_dir, checks=result.get("best_check")
    )  # Raises if the history ends before the best check.
    return RunCurves(label, history, result)
