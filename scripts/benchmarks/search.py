"""Run one 40-trial search on MNIST with three stopping policies, on the same settings in the same order."""

import argparse
import time
from functools import partial

import optuna
import torch
from timing import Timer, print_header, print_row

from ignite_es import EarlyStopping, fit
from ignite_es.integrations.optuna import Prune
from ignite_es.reference import mnist
from ignite_es.reference.classifier import create_classification_task, mlp

MAX_EPOCHS = 30
STOPPER_FACTORIES = {
    "Patience 10": lambda _: EarlyStopping(10),
    "The median pruner alone": lambda trial: EarlyStopping(rule=Prune(trial)),
    "`auto` with `Prune`": lambda trial: EarlyStopping.auto(rule=Prune(trial)),
}


def run_trial(create_stopper, data, results, trial):
    def create_task():
        model = mlp(784, trial.suggest_int("width", 32, 256, log=True), 10)
        batch_size = trial.suggest_categorical("batch_size", [64, 128, 256])
        return create_classification_task(
            "mnist", model, trial.suggest_float("lr", 1e-4, 3e-2, log=True), batch_size=batch_size, **data
        )

    results.append(
        fit(create_task, create_stopper(trial), max_epochs=MAX_EPOCHS, run_dir=False, seed=0, verbose=False)
    )
    return results[-1].best_score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=15000, help="the training and validation sample count")
    sample_count = parser.parse_args().samples
    train = tuple(tensor[:sample_count] for tensor in mnist.load_images(None, train=True))
    data = {"train": train, "val": 0.2, "test": mnist.load_images(None, train=False)}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    torch.set_num_threads(1)
    print_header("Policy", "Epochs", "CPU seconds", "Test loss", "Test accuracy")
    for name, create_stopper in STOPPER_FACTORIES.items():
        results, timer = [], Timer(time.process_time)
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
        study.optimize(partial(run_trial, create_stopper, data, results), n_trials=40)
        test, epochs = results[study.best_trial.number].test, sum(result.stopped_epoch for result in results)
        cpu_seconds = timer.get_elapsed_seconds()
        print_row(name, epochs, f"{cpu_seconds:.0f}", f"{test['loss']:.4f}", f"{test['accuracy']:.2%}")
