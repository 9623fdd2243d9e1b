"""Train a reference model or your own task with early stopping."""

import argparse
from dataclasses import replace
from typing import Any

from ignite_es.cli.arguments import (
    MIN_DELTA_OPTIONS,
    TASK_HELP,
    add_recipe_arguments,
    add_stopper_arguments,
    build_recipe,
    drop_rule_options,
)
from ignite_es.errors import UsageError
from ignite_es.rules import Auto, Reason, Rule, parse_rule
from ignite_es.rules.auto import AUTO_HORIZON
from ignite_es.training.options import Options

_PLATEAU_FLAGS = ("cuts", "factor", "patience", "rewind")


def _parse_patience(text: str) -> int | None:
    return None if text.lower() == "none" else int(text)


_parse_patience.__name__ = "number"  # argparse uses it in "invalid number value".


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", nargs="?", default="digits", help=TASK_HELP)
    stopping = parser.add_argument_group("stopping")
    rule_group = stopping.add_mutually_exclusive_group()
    rule_group.add_argument(
        "--patience",
        type=_parse_patience,
        default=argparse.SUPPRESS,
        metavar="N",
        help="stop after N consecutive checks without improvement, or none",
    )
    rule_group.add_argument("--rule", help='such as "Auto() | TimeLimit(3600)"')
    rule_group.add_argument(
        "--min-gain",
        type=float,
        metavar="FRACTION",
        help="continue while doubling the training would gain at least this fraction (default: 0.1)",
    )
    add_stopper_arguments(stopping)
    stopping.add_argument("--overwrite", action="store_true", help="replace the run in --run-dir")
    stopping.add_argument("--on-disk", action="store_true", help="keep no copy of the best weights in memory")
    stopping.add_argument("--keep", choices=("all", "trainable"), default="all", help="which weights to save")
    add_recipe_arguments(parser)
    plateau = parser.add_argument_group("settings of --plateau, each of which enables it")
    plateau.add_argument(
        "--plateau-cuts", type=int, metavar="N", help="maximum number of learning-rate reductions"
    )
    plateau.add_argument("--plateau-factor", type=float, metavar="X", help="the learning-rate multiplier")
    plateau.add_argument(
        "--plateau-patience", type=int, metavar="N", help="reduce early, after N checks without improvement"
    )
    plateau.add_argument(
        "--plateau-rewind",
        action="store_const",
        const=True,
        help="roll back to the best check at a reduction",
    )


def run_command(args: argparse.Namespace) -> int:
    rule = None if args.rule is None else parse_rule(args.rule)
    recipe = build_recipe(args)

    from ignite_es import EarlyStopping, Plateau
    from ignite_es.training.fit import run_task

    recipe = replace(recipe, stopping=_apply_rule_flags(recipe.stopping, rule, args))
    if not recipe.stopping.keys() & {"rule", "patience", *MIN_DELTA_OPTIONS}:
        recipe = recipe.with_auto_stopping()
    stopping: dict[str, Any] = dict(recipe.stopping)
    options: dict[str, Any] = {"seed": 0} | recipe.options
    is_auto = isinstance(stopping.get("rule"), Auto)
    # `Auto` is made for averaged weights, also as part of `--rule`.
    has_auto = (
        any(isinstance(leaf, Auto) for leaf in stopping["rule"].get_leaf_rules())
        if stopping.get("rule") is not None
        else False
    )
    if has_auto and options.get("average", True) is True:
        options["average"] = AUTO_HORIZON
    if args.min_gain is not None:
        if not is_auto:
            raise UsageError(
                "--min-gain applies only to the default rule, Auto. Remove it, or the other rule."
            )
        stopping["rule"] = replace(stopping["rule"], min_gain=args.min_gain)
    stopper = EarlyStopping(**stopping, overwrite=args.overwrite, in_memory=not args.on_disk, keep=args.keep)
    plateau = {
        name: value for name in _PLATEAU_FLAGS if (value := getattr(args, f"plateau_{name}")) is not None
    }
    if plateau and args.plateau is not False:
        options["plateau"] = Plateau(**plateau)
    result = run_task(
        recipe.task, Options(stopping=stopper, **options), uses_default_stopper=is_auto and rule is None
    )
    if result.reason is Reason.INTERRUPTED:
        return 130
    return 1 if result.best_check is None or result.test_error else 0


def _apply_rule_flags(
    stopping: dict[str, Any], rule: Rule | None, args: argparse.Namespace
) -> dict[str, Any]:
    """Replace the preset's stopping rule with `--patience` or `--rule`."""
    if "patience" in args:
        return stopping | {"patience": args.patience, "rule": None}
    if (args.min_delta or args.relative) and (rule is not None or "rule" in stopping):
        raise UsageError(
            '--min-delta and --relative require --patience, or a rule: --rule "Patience(5, min_delta=0.01)".'
        )
    return stopping if rule is None else drop_rule_options(stopping) | {"rule": rule}
