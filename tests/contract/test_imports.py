"""The documented import paths and parameter names. Users' programs are written against them."""

import inspect
import pkgutil

import pytest

#: For each public callable, its positional parameters in order, then "*" and its keyword parameters.
SIGNATURES = {
    "EarlyStopping": "patience min_delta * relative monitor mode rule warmup min_checks on_nonfinite average "
    "plateau path overwrite in_memory keep distributed verbose trace_func",
    "EarlyStopping.auto": "min_gain *",
    "EarlyStopping.attach": "self trainer evaluator model * optimizer checkpoint_dir restore_best data",
    "EarlyStopping.watch": "self model optimizer *",
    "EarlyStopping.__call__": "self score model *",
    "EarlyStopping.restore_best": "self model *",
    "WeightAveraging": "horizon *",
    "WeightAveraging.attach": "self stopper *",
    "Plateau": "cuts factor patience rewind *",
    "Plateau.attach": "self stopper optimizer *",
    "TensorBoardCurves": "log_dir settings axis *",
    "TensorBoardCurves.attach": "self stopper optimizer *",
    "Task": "* model train val test loss loss_weight optimizer metrics batch_size eval_batch_size scheduler "
    "scheduler_every prepare_batch forward step cache name",
    "Result": "* reason why stopped_epoch best_epoch best_check best_score monitor best_weights test "
    "train_seconds run_dir best_path history model refit",
    "fit": "task stopping *",
    "evaluate": "task split * seed device",
    "training.options.Options": "* stopping handlers tags max_epochs run_dir resume same_task seed "
    "eval_every eval_every_steps val_subset validate_on accumulate clip_norm average plateau refit device "
    "precision channels_last cuda_graph curves verbose",
    "rules.Auto": "min_gain monitor mode *",
    "rules.Patience": "n min_delta relative monitor mode smoothing *",
    "rules.Trend": "budget *",
    "rules.GeneralizationLoss": "alpha *",
    "rules.ProgressQuotient": "alpha strip *",
    "rules.SuccessiveRises": "n strip *",
    "rules.Target": "value *",
    "rules.Diverged": "value *",
    "rules.TimeLimit": "seconds *",
    "rules.Rule.observe": "self check *",
    "rules.Rule.is_met": "self progress *",
    "rules.Rule.explain": "self subject *",
    "rules.Rule.forgive": "self *",
    "rules.Rule.curves": "self *",
    "integrations.lightning.StoppingCallback": "stopper *",
    "integrations.transformers.StoppingCallback": "stopper *",
    "integrations.optuna.Prune": "trial distributed *",
    "analysis.replay.replay": "log patience rules * monitor mode part min_delta relative warmup min_checks",
    "analysis.logs.log.read_log": "path monitor mode part *",
    "analysis.compare.compare": "task rules folder * seeds stopping report",
    "analysis.plot.plot": "runs path metrics labels *",
    "reference.digits.task": "*",
    # The examples import these.
    "reference.classifier.mlp": "*",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_documented_parameters_keep_their_names_and_order(name):
    if name.startswith("integrations."):
        pytest.importorskip(name.split(".")[1])
    parameters = inspect.signature(pkgutil.resolve_name(f"ignite_es.{name}")).parameters
    expected_positional, expected_keywords = (names.split() for names in SIGNATURES[name].split("*"))
    positional = [key for key, value in parameters.items() if value.kind == value.POSITIONAL_OR_KEYWORD]
    assert positional[: len(expected_positional)] == expected_positional
    assert set(expected_keywords) <= parameters.keys()


def test_documented_enum_members_exist():
    from ignite_es import Reason, StoppingEvents, UsageError

    reasons = "patience diminishing_returns trend generalization_loss progress_quotient successive_rises "
    reasons += "target diverged time_limit nonfinite max_epochs terminated interrupted error"
    assert [Reason[name.upper()] for name in reasons.split()] == reasons.split()
    events = {"IMPROVED", "STALLED", "CHECKED", "STOPPED", "REWOUND", "FINISHING"}
    assert events <= StoppingEvents.__members__.keys() and issubclass(UsageError, ValueError)
