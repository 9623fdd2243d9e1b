"""Measure whether early stopping helps a task, and with which patience."""

import argparse
import itertools
import json
import re
import sys
import zlib
from dataclasses import asdict, replace
from pathlib import Path

from ignite_es.cli.arguments import (
    MIN_DELTA_OPTIONS,
    TASK_HELP,
    add_recipe_arguments,
    add_stopper_arguments,
    build_recipe,
    drop_rule_options,
)
from ignite_es.cli.table import format_table
from ignite_es.errors import ResumeMismatchError, escape_controls, to_local_path, validate_number
from ignite_es.rules import Auto, Patience, parse_rule
from ignite_es.rules.monitor import describe_monitor
from ignite_es.training.run.formats import replace_nonfinite

DEFAULT_PATIENCE_VALUES = (1, 2, 3, 5, 10, 20)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("task", help=TASK_HELP)
    add_argument(
        "--patience", type=int, nargs="+", action="extend", metavar="N", help="the patience values to try"
    )
    add_argument("--rule", action="append", default=[], metavar="TEXT", help="a rule to try; may be repeated")
    add_argument(
        "--min-gain", type=float, nargs="+", default=[], metavar="FRACTION", help="the min_gain values to try"
    )
    add_argument(
        "--seeds", type=int, default=3, metavar="N", help="number of seeds, starting at --seed (default: 3)"
    )
    add_argument(
        "--tolerance",
        type=float,
        default=0.01,
        metavar="FRACTION",
        help="recommend the fewest epochs within this fraction of the best validation score (default: 0.01)",
    )
    add_argument("--json", action="store_true", help="print each setting's result for each seed as JSON")
    add_stopper_arguments(parser.add_argument_group("stopping"))
    add_recipe_arguments(parser, exclude=("resume", "verbose", "curves"))


def run_command(args: argparse.Namespace) -> int:
    validate_number("--tolerance", args.tolerance, minimum=0)
    recipe = build_recipe(args)
    min_delta_options = {name: value for name, value in recipe.stopping.items() if name in MIN_DELTA_OPTIONS}
    common_options = drop_rule_options(recipe.stopping)
    has_rule_flags = args.patience or args.rule or args.min_gain
    patience = args.patience or (() if has_rule_flags else DEFAULT_PATIENCE_VALUES)
    auto_rule = recipe.stopping.get("rule", Auto())
    rules = [*(Patience(n, **min_delta_options) for n in patience), *map(parse_rule, args.rule)]
    rules += [replace(auto_rule, min_gain=gain) for gain in args.min_gain]
    if "rule" in recipe.stopping and not has_rule_flags:
        rules.append(auto_rule)
    options = dict((recipe.with_auto_stopping() if args.min_gain else recipe).options)
    # The same options map to the same directory, so that repeating the command resumes it.
    digest = zlib.crc32(repr([sorted(common_options.items()), sorted(options.items())]).encode())
    task_name = re.sub(r"\.py:.*", "", Path(args.task).name)
    base_directory = to_local_path(
        "--run-dir", options.pop("run_dir", f"runs/{task_name}/compare-{digest:08x}")
    )

    from ignite_es.analysis.compare import build_table, compare, write_csv, write_figure

    def print_progress(line: str) -> None:
        print(escape_controls(line), file=sys.stderr)

    for attempt in itertools.count(1):
        output_directory = base_directory if attempt == 1 else Path(f"{base_directory}-{attempt}")
        is_new = not output_directory.exists()
        try:
            comparison = compare(
                recipe.task,
                rules,
                output_directory,
                seeds=args.seeds,
                stopping=common_options,
                report=print_progress,
                **options,
            )
            break
        except ResumeMismatchError:
            if args.run_dir or is_new:
                raise
    recommended = comparison.recommend(args.tolerance)
    write_csv(comparison, output_directory / "compare.csv")
    write_figure(comparison, recommended, output_directory / "compare.png")
    if args.json:
        print(json.dumps(replace_nonfinite(asdict(comparison) | {"recommended": recommended.name}), indent=2))
        return 0
    header, *rows = build_table(comparison)
    print(format_table(header, rows))
    print(
        f"\nRecommended: {escape_controls(recommended.name)}, the fewest epochs within "
        f"{100 * args.tolerance:g}% of the best {describe_monitor(comparison.monitor)}."
    )
    print(escape_controls(f"Wrote {output_directory / 'compare.csv'} and {output_directory / 'compare.png'}"))
    return 0
