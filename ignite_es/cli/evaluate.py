"""Evaluate a run's best weights."""

import argparse
import json

from ignite_es.cli.arguments import TASK_HELP, add_data_dir_argument, load_recipe
from ignite_es.errors import UsageError, to_local_path
from ignite_es.rules.monitor import format_metrics
from ignite_es.training.run.formats import SETTINGS_FILENAME, read_record, replace_nonfinite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="the run directory")
    parser.add_argument("--task", help=f"{TASK_HELP} (default: the run's task)")
    add_data_dir_argument(parser)
    parser.add_argument("--device", help="the evaluation device (default: a GPU if available)")
    parser.add_argument("--refit", action="store_true", help="evaluate the refit weights, on test data only")
    parser.add_argument(
        "--same-task", action="store_true", help="evaluate even if the data or the code has changed"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run_command(args: argparse.Namespace) -> int:
    run_dir = to_local_path("The run directory", args.run)
    settings = read_record(run_dir, SETTINGS_FILENAME)
    if not (source := args.task or settings.get("source")):
        raise UsageError(f"{run_dir} was trained from Python. Specify its task: --task FILE.py:FUNCTION.")
    recipe = load_recipe(
        source, None if ":" in source else settings.get("preset"), args.data_dir or settings.get("data_dir")
    )

    from ignite_es.training.evaluation.checkpoint_evaluation import evaluate_checkpoint

    scores = evaluate_checkpoint(run_dir, recipe.task, args.device, args.refit, args.same_task)
    if args.json:
        print(json.dumps(replace_nonfinite(scores)))
    else:
        for split, metrics in scores.items():
            print(f"{split}: {format_metrics(metrics, precision=6)}")
    return 0
