"""The four invariants. Each `find_` function yields a description of each violation."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ignite_es import UsageError
from tests.invariants.hosts.base import BEST_PATH, CURVES_DIRECTORY, ScoredWeights, create_stopper
from tests.invariants.scenario import RESUMES, SECOND_RUNS, STEPS_PER_EPOCH
from tests.invariants.workload import InjectedError, Workload

FOREIGN_PATHS = [
    "weights/notes.txt",
    "weights/best_2.pt",
    "weights/best.pt.tmp",
    "weights/best_displaced.pt",
    "curves/notes.txt",
    "curves/user/events.out.tfevents.1.localhost",
    "checkpoints_0/best.ckpt",
    "checkpoints_0/best-checkpoint/model.safetensors",
]


def find_violations(scenario, root):
    """Run the scenario and its reference runs under `root`, and yield (invariant, description) pairs."""
    directory = root / "run"
    foreign_files = create_foreign_files(scenario, directory)
    runner = create_runner(scenario, directory)
    run = runner.run()
    if BEST_PATH in foreign_files and scenario.storage != "memory":
        yield from label("isolation", find_missing_refusal(run))
    else:
        baseline = create_runner(scenario, root / "baseline", has_stopper=False).run()
        if is_unexpected(baseline.error):
            raise baseline.error
        if is_unexpected(run.error):
            yield "non-interference", f"only the run with the stopper raises {run.error!r}"
            return
        yield from label("non-interference", find_interference(run, baseline))
        yield from label("score integrity", find_score_mismatches(run))
        yield from label("score integrity", find_unscored_steps(run))
        yield from label("score integrity", find_curve_mismatches(run, baseline))
        yield from label("score integrity", find_unaveraged_parameters(run, root / "untoggled"))
        if scenario.follow_up in SECOND_RUNS:
            yield from label("isolation", find_leaks_between_runs(runner, run, root / "isolated"))
        elif scenario.follow_up in RESUMES:
            yield from label("resume", find_resume_differences(run, root / "resumed"))
    yield from label("isolation", find_modified_files(directory, foreign_files))


# Non-interference.


def find_interference(run, baseline):
    """Compare with the same run without a stopper, up to the stop or the first learning-rate reduction."""
    scenario, last_step = run.workload.scenario, run.last_step
    # A final validation raises a validation's fault even if the baseline does not validate again.
    is_same_error = type(run.error) is type(baseline.error) or "validation" in (scenario.fault or "")
    if not run.early_stop and (last_step != baseline.last_step or not is_same_error):
        yield f"the run ends at step {last_step} with {run.error!r}, expected step {baseline.last_step}"
    validated_steps = {validation.step for validation in baseline.validations}
    for step, state in run.step_states.items():
        expected = baseline.step_states.get(step, {})
        if scenario.plateau and step - 1 in validated_steps and state["lr"] < expected.get("lr", []):
            last_step = step - 1
            break
        if location := find_difference(state, expected, get_tolerance(scenario)):
            yield f"after step {step}, {location} differs from the run without a stopper"
            return

    def select_logs(result):
        # The scores of averaged weights differ from the baseline's.
        return [
            (step, name, None if name == "val_loss" and scenario.average else value)
            for step, name, value in result.logs
            if step <= last_step
        ]

    logs, expected_logs = select_logs(run), select_logs(baseline)
    if find_difference(logs[: len(expected_logs)], expected_logs, get_tolerance(scenario)):
        yield f"the host's logs are {logs}, expected {expected_logs}"
    extra_logs = [(step, name) for step, name, _ in logs[len(expected_logs) :]]
    if any(step != run.last_step or run.early_stop or name == "train_loss" for step, name in extra_logs):
        yield f"the host has logged {extra_logs}, which is not a final validation"
    logged_scores = [value for _, name, value in run.logs if name == "val_loss"]
    if not are_close(logged_scores, [validation.score for validation in run.validations]):
        yield f"the host has logged {len(logged_scores)} of {len(run.validations)} validations"


# Score integrity.


def find_score_mismatches(run, earlier_validations=()):
    """Load all weights that carry a score into a fresh model, and validate them."""
    workload, validations = run.workload, [*earlier_validations, *run.validations]
    scenario = workload.scenario
    lowest = min((item.score for item in validations if math.isfinite(item.score)), default=None)
    if not are_close(run.best_score, lowest):
        yield f"best_score is {run.best_score}, but the lowest validation loss was {lowest}"
    if run.best_score is None:
        return
    if scenario.storage != "memory" and run.best_path is None:
        yield "best_path is None"
    if not are_close(run.final_score, run.best_score):
        yield f"the final model scores {run.final_score}, but best_score is {run.best_score}"
    final_state = ScoredWeights("the final state_dict", run.final_weights, run.best_score)
    for source, weights, score, is_best in [final_state, *run.scored_weights]:
        if is_best and not are_close(score, run.best_score):
            yield f"{source} has the score {score}, but best_score is {run.best_score}"
        elif weights is not None:
            yield from find_irreproducible_score(workload, validations, source, weights, score)
    yield from find_violated_constraint(run, validations)


def find_irreproducible_score(workload, validations, source, weights, score):
    # Parameters outside the model are not in its state, so those of the validation are used.
    biases = [item.loss_bias for item in validations if are_close(item.score, score)]
    try:
        actual = [workload.compute_score(workload.load_fresh_network(weights), bias) for bias in biases]
    except KeyError as error:
        yield f"{source} does not load: {error}"
        return
    if not any(are_close(value, score) for value in actual):
        yield f"{source} has the score {score}, but its weights score {actual}"


def find_violated_constraint(run, validations):
    workload = run.workload
    if workload.scenario.constraint and not workload.scenario.user_ema:  # The user's EMA is not pruned.
        step = min((item.step for item in validations if are_close(item.score, run.best_score)), default=0)
        weight = run.final_weights[f"network.{workload.constrained_name}"]
        if find_difference(workload.apply_constraint(weight.clone(), step), weight, 1e-6):
            yield f"the best weights violate the constraint {workload.scenario.constraint!r}"


def find_unscored_steps(run):
    """Unless the stopper or an exception ended the run, the best is at least as good as the last weights."""
    if run.early_stop or run.error or not run.validations:
        return
    workload, state = run.workload, run.step_states[run.last_step]
    network = workload.load_fresh_network(state["weights"])
    for name, value in state["user state"]["ema"].items():
        network.get_parameter(name).data.copy_(value)
    score = workload.compute_score(network, state["user state"]["loss_bias"])
    if run.best_score is not None and score < run.best_score and not are_close(score, run.best_score):
        yield f"the last weights score {score} and were discarded for best_score {run.best_score}"


def find_curve_mismatches(run, baseline):
    """Each validation that the host schedules is a check, and a point in TensorBoard."""
    checks = run.validations[: sum(item.step <= run.last_step for item in baseline.validations)]
    if run.check_count != len(checks):
        yield f"the stopper has counted {run.check_count} checks, expected {len(checks)}"
    if run.workload.scenario.tensorboard:
        scores = [score for _, score in read_curve(run.directory / CURVES_DIRECTORY)]
        if not are_close(scores, expected := [check.score for check in checks]):
            yield f"TensorBoard shows {scores}, expected {expected}"


def find_unaveraged_parameters(run, directory):
    """Toggling `requires_grad` changes no gradient, so it must not change the score of the average."""
    scenario = run.workload.scenario
    if scenario.optimizers == "toggled" and scenario.average:
        twin = create_runner(replace(scenario, optimizers="several"), directory).run()
        scores, expected = ([item.score for item in result.validations] for result in (run, twin))
        if not are_close(scores, expected):
            yield f"the average scores {scores} with toggled optimizers, and {expected} without"


# Isolation.


def create_foreign_files(scenario, directory):
    names = FOREIGN_PATHS if scenario.foreign_files else []
    if scenario.foreign_files == "at path" and not scenario.overwrite:
        names = [*names, BEST_PATH]
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"The user's {name}")
    return read_files(directory)


def find_modified_files(directory, expected_files):
    files = read_files(directory)
    for name, contents in expected_files.items():
        if files.get(name) != contents:
            yield f"{name} was {'replaced' if name in files else 'deleted'}"


def find_missing_refusal(run):
    """A plain loop may first call the stopper at its first check. Other hosts are refused before training."""
    scenario = run.workload.scenario
    max_step = scenario.validation_interval * STEPS_PER_EPOCH if scenario.host == "plain" else 0
    has_ended_before = max_step and scenario.fault and scenario.fault_step <= max_step
    if run.last_step > max_step or not (isinstance(run.error, UsageError) or has_ended_before):
        yield f"expected UsageError for an existing {BEST_PATH}, got {run.error!r} at step {run.last_step}"


def find_leaks_between_runs(first_runner, first, isolated_directory):
    """Train another fold in the same directory, and compare it with that fold in an empty directory."""
    scenario, directory = first.workload.scenario, first.directory
    first_files, first_curve = read_files(directory), read_curve(directory / CURVES_DIRECTORY)
    stopper = None if scenario.follow_up == "new stopper" else first_runner.stopper
    model = first.workload.model if scenario.follow_up == "same stopper and model" else None
    second = create_runner(scenario, directory, fold=1, stopper=stopper, model=model).run()
    may_replace = scenario.overwrite or (stopper and scenario.host == "plain")
    has_numbered_file = stopper and scenario.storage == "checkpoint_dir"
    if may_replace:
        first_files.pop(BEST_PATH, None)
    if BEST_PATH in first_files and not has_numbered_file:
        yield from find_missing_refusal(second)
    else:
        isolated = create_runner(scenario, isolated_directory, fold=1).run()
        yield from label_run("the second run", find_run_differences(second, isolated))
        yield from label_run("the second run", find_score_mismatches(second))
        curves = [read_curve(path) for path in (directory / "curves", directory / "curves/run_2")]
        expected = read_curve(isolated_directory / CURVES_DIRECTORY)
        has_first_curve = any(name.endswith(".ignite_es") for name in first_files)
        if find_difference(curves[1] if has_first_curve else curves[0], expected):
            yield f"TensorBoard shows {curves}, expected {first_curve} and {expected}"
    yield from find_modified_files(directory, first_files)
    if first_curve and find_difference(read_curve(directory / CURVES_DIRECTORY), first_curve):
        yield "the second run has changed the first run's TensorBoard curve"
    score = first.workload.compute_score(first.workload.network, first.workload.loss_bias)
    if model is None and not are_close(score, first.final_score):
        yield "the second run has changed the first run's model"


# Resume.


def find_resume_differences(twin, directory):
    """Split the run in two, and compare the parts with the uninterrupted twin."""
    scenario = twin.workload.scenario
    split_step = scenario.split_epoch * STEPS_PER_EPOCH
    if twin.last_step < split_step:
        return
    foreign_files = create_foreign_files(scenario, directory)
    runner = create_runner(scenario, directory)
    if scenario.follow_up == "resume after interrupt":
        runner.workload.interrupt_step = split_step + scenario.lost_steps
        first = runner.run()
    else:
        first = runner.run(max_epochs=scenario.split_epoch)
    if is_unexpected(first.error):
        yield f"the first part raises {first.error!r}"
        return
    if scenario.follow_up == "continue":
        second = runner.run()
    else:
        second = create_runner(scenario, directory).run(resume_epoch=scenario.split_epoch)
    yield from find_modified_files(directory, foreign_files)
    # In these cases the run cannot equal its twin, and a warning must name the cause.
    is_possible_by_warning = {
        "in_memory=False": scenario.storage == "path only",
        # A prediction renormalizes the restored weights, which is indistinguishable from the user's change.
        "has changed since": scenario.model == "max norm" and scenario.user_ema,
        # The new process has not been given the validation function or data yet.
        "were not validated": scenario.host in ("plain", "ignite") and not second.validations,
    }
    if any(
        is_possible and key in text
        for key, is_possible in is_possible_by_warning.items()
        for text in second.warnings
    ):
        return
    # The first part's final validation sees weights that the twin never validates. They may be the best,
    # unless the resumed checkpoint precedes that validation.
    is_first_better = None not in (first.best_score, twin.best_score) and first.best_score < twin.best_score
    is_retained = scenario.follow_up == "continue" or are_close(second.best_score, first.best_score)
    has_extra_best = is_first_better and is_retained
    earlier_validations = first.validations if is_retained or not is_first_better else twin.validations
    differences = find_run_differences(second, twin, split_step, compare_best=not has_extra_best)
    yield from label_run("the resumed run", differences)
    yield from label_run("the resumed run", find_score_mismatches(second, earlier_validations))
    curve, expected = (read_curve(path / CURVES_DIRECTORY) for path in (directory, twin.directory))
    if find_difference(curve, expected, get_tolerance(scenario)):
        yield f"TensorBoard shows {curve}, expected {expected}"


# Shared functions.


def create_runner(scenario, directory, *, has_stopper=True, stopper=None, fold=0, model=None):
    module = import_module(f"tests.invariants.hosts.{scenario.host}")  # It may import an optional library.
    if has_stopper:
        stopper = stopper or create_stopper(scenario, directory)
    runner_class = getattr(module, f"{scenario.host.capitalize()}Runner")
    return runner_class(Workload(scenario, fold, model), stopper, directory)


def find_run_differences(run, expected, after_step=0, compare_best=True):
    def summarize(result):
        steps = {step: state for step, state in result.step_states.items() if step > after_step}
        summary = {"step": steps, "reason": result.reason, "error": type(result.error)}
        best = {name: getattr(result, name) for name in ("best_score", "best_epoch", "final_weights")}
        return summary | best if compare_best else summary

    if is_unexpected(run.error):
        yield f"it raises {run.error!r}"
    elif location := find_difference(
        summarize(run), summarize(expected), get_tolerance(run.workload.scenario)
    ):
        yield f"{location} differs from the reference run"


def find_difference(actual, expected, tolerance=0.0, location="value"):
    """Return the location of the first difference in two nested containers, or `None`. NaN equals NaN."""
    if isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        for key in dict.fromkeys(itertools.chain(actual, expected)):
            child = f"{location}[{key!r}]"
            if key not in actual or key not in expected:
                return child
            if found := find_difference(actual[key], expected[key], tolerance, child):
                return found
        return None
    if isinstance(actual, torch.Tensor | float) and isinstance(expected, torch.Tensor | float):
        left, right = (torch.as_tensor(value, dtype=torch.float64).to_dense() for value in (actual, expected))
        is_equal = left.shape == right.shape and left.allclose(right, tolerance, tolerance, equal_nan=True)
        return None if is_equal else location
    return None if actual == expected else location


def get_tolerance(scenario):
    """Runs are bitwise equal, except that repeating `max_norm`'s renormalization changes the last bit."""
    return 1e-5 if scenario.model == "max norm" else 0.0


def are_close(actual, expected):
    """Hosts average the batches' losses in float32 or in float64."""
    return find_difference(actual, expected, tolerance=1e-6) is None


def is_unexpected(error):
    return error is not None and not isinstance(error, InjectedError | KeyboardInterrupt)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_curve(directory):
    """Return the (epoch, score) points that TensorBoard shows for the run in `directory`."""
    if not directory.is_dir():
        return []
    events = EventAccumulator(str(directory)).Reload()
    has_scores = "stopping/score" in events.Tags()["scalars"]
    return [(point.step, point.value) for point in events.Scalars("stopping/score")] if has_scores else []


def label(invariant, descriptions):
    return ((invariant, description) for description in descriptions)


def label_run(run_name, descriptions):
    return (f"in {run_name}, {description}" for description in descriptions)
