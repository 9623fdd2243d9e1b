"""Plots the training and validation curves of runs. Requires neither torch nor a display."""

import io
import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ignite_es.errors import UsageError, escape_controls, escape_lines, to_local_path

#: The Okabe-Ito palette, which is colorblind-safe.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MAX_PANELS = 4
STOP_MESSAGE_WIDTH = 88
_STYLES: dict[str, dict[str, Any]] = {
    "training": {"linestyle": (0, (3, 2)), "linewidth": 1.2},
    "validation": {"linewidth": 1.8},
    "best": {"marker": "*", "markersize": 14, "markeredgecolor": "white", "linestyle": "", "zorder": 5},
    "stop": {"marker": "|", "markersize": 22, "markeredgewidth": 2, "linestyle": "", "zorder": 4},
    "learning-rate reduction": {
        "marker": "v",
        "markersize": 7,
        "markerfacecolor": "white",
        "linestyle": "",
        "zorder": 6,
    },
}
_WAIT_ALPHA = 0.1


class InlineFigure(Figure):
    """A notebook shows it, although pyplot is not loaded."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=100)
        return buffer.getvalue()


@dataclass(frozen=True)
class RunCurves:
    label: str
    history: Sequence[Mapping[str, float]]
    result: Mapping[str, Any]  # Empty while the run is in progress.

    @property
    def marker_rows(self) -> dict[str, list[Mapping[str, float]]]:
        rows = self.history
        best_so_far = [row for row in rows if row.get("improved")][-1:]
        return {
            "best": [self._best_row] if self.result.get("best_check") is not None else best_so_far,
            "stop": [rows[-1]] if self.result else [],
            "learning-rate reduction": [
                row
                for row, next_row in itertools.pairwise(rows)
                if next_row.get("cuts", 0) > row.get("cuts", 0)
            ],
        }

    @property
    def _best_row(self) -> Mapping[str, float]:
        """The weights of a final validation have no row. An older run has only their score."""
        check, score = self.result["best_check"], self.result["best_score"]
        row = next((row for row in self.history if row["check"] >= check), self.history[-1])
        if (row["check"], row["score"]) == (check, score):
            return row
        metrics = self.result.get("val") or {self.result["monitor"]: score}
        position = {"epoch": row["epoch"], "step": row["step"], "score": score}
        if row["check"] > check:  # An older state has no history up to it.
            return {"epoch": self.result["best_epoch"], "step": math.nan}
        return position | {f"val_{name.removeprefix('val_')}": value for name, value in metrics.items()}

    @property
    def legend_text(self) -> str:
        parts = [f"best at epoch {row['epoch']}" for row in self.marker_rows["best"]]
        if self.result:
            parts.append(f"stopped at {self.result['stopped_epoch']} ({self.result['reason']})")
        stop_message = (
            "\n" + textwrap.fill(self.result["why"], STOP_MESSAGE_WIDTH) if "why" in self.result else ""
        )
        return escape_lines(f"{self.label}: {', '.join(parts)}{stop_message}")


def draw_curves(runs: Sequence[RunCurves], metrics: Sequence[str] = ()) -> Figure:
    """Draw one panel per metric, by default for the first `MAX_PANELS` metrics."""
    columns = dict.fromkeys(name for run in runs for name in run.history[-1] if name.startswith("val_"))
    available = [name.removeprefix("val_") for name in columns]
    if unknown := [metric for metric in metrics if metric not in available]:
        raise UsageError(
            f"There is no metric {unknown[0]!r} to plot. The metrics are: {', '.join(available)}."
        )
    metrics = metrics or available[:MAX_PANELS] or ["score"]
    has_checks_within_epochs = any(
        len({row["epoch"] for row in run.history}) < len(run.history) for run in runs
    )
    axis = "step" if has_checks_within_epochs else "epoch"

    # Fixed margins, in inches: a layout engine would render the figure twice.
    width, bottom_margin, height = max(6.4, 4.2 * len(metrics)), 0.95 + _compute_legend_height(runs), 2.9
    figure = InlineFigure(figsize=(width, bottom_margin + height + 0.12), dpi=150)
    margins = {"left": 0.75 / width, "right": 1 - 0.12 / width, "wspace": 0.25}
    figure_height = figure.get_figheight()
    panels = figure.subplots(
        1,
        len(metrics),
        squeeze=False,
        gridspec_kw=margins | {"bottom": bottom_margin / figure_height, "top": 1 - 0.12 / figure_height},
    )[0]
    for panel, metric in zip(panels, metrics, strict=True):
        for run, color in zip(runs, itertools.cycle(COLORS)):
            _draw_run(panel, run, metric, axis, color)
        _style_panel(panel, axis, metric)
    _add_legends(figure, runs)
    return figure


def plot_run(run: RunCurves, path: str | PathLike[str] | None) -> Figure:
    if not run.history:
        raise UsageError("There are no checks to plot yet.")
    figure = draw_curves([run])
    if path is not None:
        save_figure(figure, path)
    return figure


def save_figure(figure: Figure, path: str | PathLike[str], metadata: dict[str, str] | None = None) -> None:
    path = to_local_path("The figure's path", path)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"Cannot write a figure as {path.name}. The extension must be .png, .svg or .pdf.")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=200, metadata=metadata)


def _draw_run(panel: Axes, run: RunCurves, metric: str, axis: str, color: str) -> None:
    def plot_column(rows: Sequence[Mapping[str, float]], column: str, style: str) -> None:
        values = [row.get(column, math.nan) for row in rows]
        panel.plot([row[axis] for row in rows], values, color=color, **_STYLES[style])

    column = metric if metric == "score" and "val_score" not in run.history[-1] else f"val_{metric}"
    plot_column(run.history, f"train_{metric}", "training")
    plot_column(run.history, column, "validation")
    marker_rows = run.marker_rows
    for style, rows in marker_rows.items():
        plot_column(rows, column, style)
    for best, stop in zip(marker_rows["best"], marker_rows["stop"], strict=False):
        panel.axvspan(best[axis], stop[axis], color=color, alpha=_WAIT_ALPHA, linewidth=0)


def _style_panel(panel: Axes, axis: str, metric: str) -> None:
    panel.set_xlabel(axis)
    panel.set_ylabel(escape_controls(metric), parse_math=False)
    panel.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    panel.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(color="0.92", linewidth=0.8)
    panel.set_axisbelow(True)
    y_min, y_max = panel.dataLim.intervaly
    if y_min > 0 and y_max / y_min > 50:
        panel.set_yscale("log")


def _compute_legend_height(runs: Sequence[RunCurves]) -> float:
    return sum(0.21 + 0.15 * run.legend_text.count("\n") for run in runs)


def _add_legends(figure: Figure, runs: Sequence[RunCurves]) -> None:
    used_styles = [name for name in _STYLES if any(run.marker_rows.get(name, True) for run in runs)]
    handles: list[Any] = [Line2D([], [], color="0.3", label=name, **_STYLES[name]) for name in used_styles]
    handles += (
        [Patch(color="0.3", alpha=2 * _WAIT_ALPHA, linewidth=0, label="wait")]
        if "stop" in used_styles
        else []
    )
    options: dict[str, Any] = {"frameon": False, "fontsize": 9, "loc": "lower center"}
    style_legend_anchor = (0.5, (0.1 + _compute_legend_height(runs)) / figure.get_figheight())
    figure.legend(
        handles=handles, ncols=len(handles), columnspacing=1.2, bbox_to_anchor=style_legend_anchor, **options
    )
    lines = [Line2D([], [], color=color, linewidth=3) for _, color in zip(runs, itertools.cycle(COLORS))]
    # Set the labels afterward, since matplotlib may drop a label that starts with an underscore.
    for text, run in zip(figure.legend(lines, ["run"] * len(runs), **options).get_texts(), runs, strict=True):
        text.set(text=run.legend_text, parse_math=False)
