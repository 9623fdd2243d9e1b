"""Search for a learning rate and a width from two processes, which share Optuna's journal file."""

import multiprocessing

import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage

from ignite_es import EarlyStopping, fit
from ignite_es.integrations.optuna import Prune
from ignite_es.reference import digits
from ignite_es.reference.classifier import mlp


def objective(trial):
    def create_task():
        task = digits.task()
        task.model = mlp(64, trial.suggest_int("width", 16, 256, log=True), 10)
        task.optimizer = torch.optim.Adam(
            task.model.parameters(), trial.suggest_float("lr", 1e-4, 0.1, log=True)
        )
        return task

    stopper = EarlyStopping.auto(rule=Prune(trial))
    return fit(create_task, stopper, run_dir=False, seed=0, verbose=False).best_score


def load_or_create_study():
    storage = JournalStorage(JournalFileBackend("search.log"))
    return optuna.create_study(study_name="digits", storage=storage, load_if_exists=True)


def run_worker():
    torch.set_num_threads(1)
    load_or_create_study().optimize(objective, n_trials=10)


if __name__ == "__main__":
    load_or_create_study()
    workers = [multiprocessing.get_context("spawn").Process(target=run_worker) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    study = load_or_create_study()
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"Best: {study.best_params}. Pruned {len(pruned)} of {len(study.trials)} trials.")
