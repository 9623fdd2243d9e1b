import optuna
import pytest

from ignite_es import EarlyStopping, UsageError
from ignite_es.integrations.optuna import Prune


def test_every_fold_is_reported_and_folds_after_pruning_stop_at_once():
    def objective(trial):
        for scores in ([1.0, 0.9], [9.0, 9.0], [1.0, 1.0]):
            stopper = EarlyStopping(rule=Prune(trial))
            any(stopper(score) for score in scores)
        return 1.0

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=5.0))
    study.optimize(objective, 1)
    trial = study.trials[0]
    assert (trial.state.name, trial.intermediate_values) == ("PRUNED", {1: 1.0, 2: 0.9, 3: 9.0, 4: 1.0})


def test_multi_objective_study_is_rejected():
    with pytest.raises(UsageError, match="several objectives"):
        Prune(optuna.create_study(directions=["minimize"] * 2).ask())


def test_objective_runs_again_with_the_frozen_best_trial():
    def objective(trial):
        (stopper := EarlyStopping(rule=Prune(trial)))(1.0)
        return stopper.best_score

    (study := optuna.create_study()).optimize(objective, 1)
    assert objective(study.best_trial) == 1
