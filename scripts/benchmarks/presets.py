"""Measure the test accuracy and epochs of the reference models' presets over several seeds."""

import argparse
import tempfile
from statistics import fmean, stdev

from timing import print_header, print_row

from ignite_es import EarlyStopping, fit, reference

SEED_COUNTS = {"mnist": 5, "cifar10": 3, "cora": 20}


def train_recipe(recipe, seed):
    with tempfile.TemporaryDirectory() as run_dir:
        options = recipe.options | {"seed": seed, "run_dir": run_dir, "verbose": False, "curves": False}
        return fit(recipe.task, EarlyStopping(**recipe.stopping), **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=SEED_COUNTS)
    parser.add_argument("--presets", nargs="+", choices=reference.PRESETS, default=reference.PRESETS)
    args = parser.parse_args()
    print_header("Model", "Preset", "Test accuracy, %", "Best epoch", "Epochs", "Each seed")
    for name in args.models:
        for preset in args.presets:
            results = [
                train_recipe(reference.get_recipe(name, preset), seed) for seed in range(SEED_COUNTS[name])
            ]
            scores = [100 * result.test["accuracy"] for result in results]
            mean_best_epoch = fmean(result.best_epoch for result in results)
            mean_epochs = fmean(result.stopped_epoch for result in results)
            cells = [
                f"{fmean(scores):.2f} ± {stdev(scores):.2f}",
                f"{mean_best_epoch:.1f}",
                f"{mean_epochs:.1f}",
            ]
            print_row(name, preset, *cells, " ".join(f"{score:.2f}" for score in scores))
