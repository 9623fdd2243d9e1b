"""Time ignite_es and the baselines alternately, on the same data, network, batch size and threads.

    python scripts/benchmarks/speed.py epoch mnist cifar10 cora    # the time per epoch
    python scripts/benchmarks/speed.py stop mnist cifar10 cora     # the time until early stopping

Times run from the first step until the best weights are restored. Needs the extras `reference` and `dev`.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean, median

import peers
import torch
from timing import Timer, print_header, print_row, run_alternately
from workloads import Workload

from ignite_es import EarlyStopping, fit, reference

IGNITE_ES_LABEL, COPIED_STEP_LABEL = "ignite_es", "bare loop with our step copied in"
BASELINES = {
    "tutorial loop": (peers.train_tutorial_loop, "loader"),
    "Lightning, as in its docs": (peers.train_with_lightning, "loader"),
    "Ignite, as in its docs": (peers.train_with_ignite, "loader"),
    "Lightning, prepared tensors": (peers.train_with_lightning, "tensors"),
    "Ignite, prepared tensors": (peers.train_with_ignite, "tensors"),
    "bare loop": (peers.train_plain_loop, "tensors"),
    COPIED_STEP_LABEL: (peers.train_plain_loop, "copied"),
}
EPOCHS = {"mnist": 3, "cifar10": 1, "cora": 50}


def run_baseline(baseline, name, seed, epochs, output_directory, args):
    train, style = BASELINES[baseline]
    workload, timer = Workload(name, style, seed, torch.device(args.device), epochs), Timer()
    epoch_count = train(workload, output_directory, timer)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return timer.get_elapsed_seconds(), epoch_count, workload.evaluate(workload.test)["accuracy"]


def run_fit(name, seed, epochs, output_directory, args):
    recipe = reference.get_recipe(name, "tuned")
    stopping = recipe.stopping
    options = recipe.options | {"device": args.device, "cuda_graph": args.cuda_graph}
    if epochs:  # Validate as often as the baselines. Averaging counts only in the `stop` measurement.
        eval_every = reference.get_recipe(name, "classic").options.get("eval_every", 1)
        stopping = {"patience": None}
        options |= {"max_epochs": epochs, "eval_every": eval_every, "average": False, "plateau": False}
    options |= {"precision": args.precision} if args.precision else {}
    result = fit(
        recipe.task, EarlyStopping(**stopping), seed=seed, run_dir=output_directory, verbose=False, **options
    )
    return result.train_seconds, result.stopped_epoch, result.test["accuracy"]


def measure_model(name, args):
    epochs = EPOCHS[name] if args.measurement == "epoch" else None
    contenders = [*(args.peers or (BASELINES if epochs else ["bare loop"])), IGNITE_ES_LABEL]

    def run_contender(contender, seed):
        run = run_fit if contender == IGNITE_ES_LABEL else partial(run_baseline, contender)
        with tempfile.TemporaryDirectory() as output_directory:
            return run(name, seed, epochs, Path(output_directory), args)

    functions = [partial(run_contender, contender) for contender in contenders]
    results = run_alternately(functions, args.repeats, pass_index=True)
    median_seconds = [median(run[0] for run in runs) / (epochs or 1) for runs in results]
    print()
    print_header(name, "median seconds", "time ratio", "epochs", "test accuracy")
    for contender, seconds, runs in zip(contenders, median_seconds, results, strict=True):
        epoch_count, accuracy = (fmean(run[index] for run in runs) for index in (1, 2))
        ratio = seconds / median_seconds[-1]
        print_row(contender, f"{seconds:.4g}", f"{ratio:.2f}", f"{epoch_count:.1f}", f"{accuracy:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=("epoch", "stop"))
    parser.add_argument("models", nargs="+", choices=EPOCHS)
    parser.add_argument("--repeats", type=int, default=3, help="each repeat uses a different seed")
    parser.add_argument(
        "--peers", nargs="+", choices=BASELINES, help="the baselines (default for `stop`: bare loop)"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", help="the precision of ignite_es, overriding the preset")
    parser.add_argument("--cuda-graph", action="store_true")
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {args.device}")
    for model in args.models:
        measure_model(model, args)
