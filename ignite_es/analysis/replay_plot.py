"""Plots of replays: the score curve, and below it how long each rule would have trained."""

import math
import os
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter, MaxNLocator

from ignite_es.analysis.replay import Replay
from ignite_es.errors import UsageError, escape_controls
from ignite_es.utils.plotting import COLORS, save_figure

MAX_LOGS, MAX_RULES = 12, 30
_FOREGROUND_COLOR = "#262626"
_CURVE_HEIGHT_INCHES, _ROW_HEIGHT_INCHES = 2.6, 0.23


def plot_replays(replays: Sequence[Replay], path: str | os.PathLike[str]) -> Figure:
    """Write a PNG, SVG or PDF with one panel per log."""
    rule_count = max(len(replay.rules) for replay in replays)
    if len(replays) > MAX_LOGS or rule_count > MAX_RULES:
        raise UsageError(
            f"A plot supports at most {MAX_LOGS} logs and {MAX_RULES} rules, "
            f"got {len(replays)} and {rule_count}."
        )
    column_count = 1 if len(replays) == 1 else 2
    row_count = math.ceil(len(replays) / column_count)
    height = _CURVE_HEIGHT_INCHES + _ROW_HEIGHT_INCHES * (rule_count + 1) + 1
    figure = Figure(figsize=(6.8 * column_count, height * row_count), layout="constrained")
    for replay, panel in zip(
        replays, figure.subfigures(row_count, column_count, squeeze=False).flat, strict=False
    ):
        _draw_panel(panel, replay)
    save_figure(figure, path)
    return figure


def _draw_panel(panel: SubFigure, replay: Replay) -> None:
    heights = (_CURVE_HEIGHT_INCHES, _ROW_HEIGHT_INCHES * (len(replay.rules) + 1))
    curve_axes, bar_axes = panel.subplots(2, sharex=True, height_ratios=heights)
    _draw_curve(curve_axes, replay)
    _draw_rules(curve_axes, bar_axes, replay)
    for axes in (curve_axes, bar_axes):
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(which="both", labelsize=8)
    legend_handles = [
        Line2D(
            [],
            [],
            color=_FOREGROUND_COLOR,
            linestyle="",
            marker=marker,
            markerfacecolor=face_color,
            label=label,
        )
        for label, marker, face_color in (
            ("log's best", "*", _FOREGROUND_COLOR),
            ("rule's best", "o", "white"),
            ("stop", "X", _FOREGROUND_COLOR),
        )
    ]
    curve_axes.legend(
        handles=legend_handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8
    )


def _draw_curve(axes: Axes, replay: Replay) -> None:
    scores = replay.log.scores
    checks, is_finite = np.arange(1, len(scores) + 1), np.isfinite(scores)
    axes.plot(checks, np.where(is_finite, scores, np.nan), color=_FOREGROUND_COLOR, linewidth=1.1)
    axes.axhline(replay.best_score, color="0.65", linewidth=0.6, linestyle=":", zorder=0)
    axes.plot(replay.best_check, replay.best_score, "*", color=_FOREGROUND_COLOR, markersize=7, zorder=5)
    axes.update_datalim([(len(scores), replay.best_score)])  # Checks at the end may all be NaN.
    finite_scores = scores[is_finite]
    # On a linear scale, large initial values would flatten the rest of the curve.
    if replay.log.mode == "min" and finite_scores.max() > 10 * finite_scores.min() > 0:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(0, 0)))
    axes.set_ylabel(escape_controls(replay.log.monitor), fontsize=9, parse_math=False)
    title = escape_controls("/".join(replay.log.path.parts[-2:]))
    axes.set_title(title[-70:], loc="left", fontsize=9, parse_math=False)


def _draw_rules(curve_axes: Axes, bar_axes: Axes, replay: Replay) -> None:
    scores, annotations = replay.log.scores, []
    for index, row in enumerate(replay.rules):
        color, last_check = COLORS[index % len(COLORS)], row.stopped_check or len(scores)
        bar_axes.plot([1, last_check], [index, index], color=color, linewidth=1)
        if row.best_check:
            bar_axes.plot(
                [row.best_check, last_check], [index, index], color=color, linewidth=3, solid_capstyle="butt"
            )
            for axes, y, size in ((bar_axes, index, 5), (curve_axes, scores[row.best_check - 1], 8)):
                axes.plot(row.best_check, y, "o", color=color, markerfacecolor="white", markersize=size)
        if row.stopped_check:
            curve_axes.axvline(last_check, color=color, linewidth=0.7, linestyle="--", alpha=0.7, zorder=0)
            for axes, y in ((bar_axes, index), (curve_axes, scores[last_check - 1])):
                axes.plot(
                    last_check, y, "X", color=color, markeredgecolor="white", markeredgewidth=0.4, zorder=4
                )
            gap_text = f"{row.worse_share:.1%} worse, " if math.isfinite(row.worse_share) else ""
            annotations.append(f"{gap_text}saves {row.saved_share:.0%}")
        else:
            annotations.append("no stop in this log")
    indices = range(len(replay.rules))
    labels = [textwrap.fill(row.rule, 30, max_lines=2, placeholder=" ...") for row in replay.rules]
    bar_axes.set_yticks(indices, labels, parse_math=False)
    bar_axes.set_ylim(len(indices) - 0.3, -0.7)
    bar_axes.set_xlabel("check", fontsize=9)
    bar_axes.xaxis.set_major_locator(MaxNLocator(nbins="auto", steps=[1, 2, 5, 10], integer=True))
    bar_axes.spines["left"].set_visible(False)
    bar_axes.tick_params(axis="y", length=0)
    for index, annotation in enumerate(annotations):
        bar_axes.text(
            1.01, index, annotation, transform=bar_axes.get_yaxis_transform(), va="center", fontsize=8
        )
