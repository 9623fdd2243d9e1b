"""Non-interference, score integrity, resume and release in `fit`, through public names only.

To draw more scenarios, set `IGNITE_ES_FIT_SCENARIO_COUNT`.
"""

import gc
import multiprocessing
import os
import signal
import threading
import weakref
from contextlib import nullcontext
from functools import cache
from tempfile import mkdtemp

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from ignite.engine import Events

from ignite_es import EarlyStopping, fit
from tests.invariants.fit import fit_zoo
from tests.invariants.fit import reference_loop as reference
from tests.invariants.fit.reference_loop import MAX_EPOCHS, STEPS_PER_EPOCH, Scenario, create_task

SCENARIO_COUNT = int(os.environ.get("IGNITE_ES_FIT_SCENARIO_COUNT", "10"))
STEP_COUNT = MAX_EPOCHS * STEPS_PER_EPOCH
ENDINGS = ("max_epochs", "sigint", "exception")
#: The values of each field of `Scenario`, with the default first.
FIELD_VALUES = {
    "model": [*fit_zoo.MODEL_FACTORIES],
    "loss": [*fit_zoo.LOSS_FACTORIES],
    "data": [
        "tensors",
        "shuffling loader",
        "epoch counter sampler",
        "in-place sampler",
        "length-sorted",
        "stream",
    ],
    "has_one_pass_test": [False, True],
    "eval_batch_size": [4, 1, 64],
    "optimizer": [*fit_zoo.OPTIMIZER_FACTORIES],
    "scheduler_every": [None, "epoch", "step"],
    "clip_norm": [None, 0.1],
    "average": [False, True],
}
#: Each scenario changes one field. The caches also get batches of varying length.
SCENARIOS = {"default": Scenario()} | {
    f"{name}={value}": Scenario(**{name: value})
    for name, values in FIELD_VALUES.items()
    for value in values[1:]
}
SCENARIOS |= {
    f"model={name}": Scenario(name, data="length-sorted") for name in ("rotary cache", "table per length")
}


def run_fit(scenario, task, handlers=(), **options):
    """Return the result, the state after each step, and a copy of (model, loss) for each validation."""
    states, copies = {}, []

    def attach_recorders(trainer, evaluator):
        evaluator.on(Events.COMPLETED)(lambda: copies.append(reference.copy_model_and_loss(task)))

        @trainer.on(Events.ITERATION_COMPLETED)
        def record_state():
            states[trainer.state.iteration] = reference.capture_state(task)

    stopper = EarlyStopping(patience=None, average=scenario.average)
    options = create_options(scenario) | options
    return fit(task, stopper, handlers=[attach_recorders, *handlers], **options), states, copies


def create_options(scenario):
    options = {"max_epochs": MAX_EPOCHS, "seed": scenario.seed, "clip_norm": scenario.clip_norm}
    return options | {"run_dir": mkdtemp(dir="."), "device": "cpu", "curves": False, "verbose": False}


def assert_same_state(actual, expected, label):
    paths = sorted(path for path in actual | expected if actual.get(path, ...) != expected.get(path, ...))
    assert not paths, f"{label}: {len(paths)} values differ: {', '.join(paths[:8])}"


def record_forward_calls(calls):
    """Register a global hook, which is not part of the model's state and also applies to its copies."""

    def record_call(module, arguments):
        if isinstance(module, fit_zoo.Network):
            calls.append((module.training, torch.is_grad_enabled(), arguments[0].tolist()))

    return torch.nn.modules.module.register_module_forward_pre_hook(record_call)


def verify_non_interference(scenario):
    expected_states, expected_copies = reference.run_reference_loop(scenario, create_task(scenario))
    result, states, _ = run_fit(scenario, create_task(scenario))
    assert list(states) == list(expected_states)
    for step, state in states.items():
        assert_same_state(state, expected_states[step], f"step {step}")
    if not scenario.average:
        losses = [
            reference.compute_dataset_loss(scenario, *pair, reference.VAL_SET) for pair in expected_copies
        ]
        assert [row["val_loss"] for row in result.history] == pytest.approx(losses, rel=1e-5)


def verify_forward_calls(scenario):
    scenario = scenario._replace(average=False)  # Averaging adds a validation of the raw weights.
    with record_forward_calls(expected_calls := []):
        reference.run_reference_loop(scenario, create_task(scenario))
    with record_forward_calls(calls := []):
        run_fit(scenario, create_task(scenario))
    assert calls[0] == expected_calls[0], "The first forward call is not that of the first training batch."
    assert calls == expected_calls


def verify_scores(scenario):
    result, _, copies = run_fit(scenario, task := create_task(scenario))
    losses = [
        reference.compute_dataset_loss(scenario, *pair, reference.VAL_SET) for pair in copies[:MAX_EPOCHS]
    ]
    assert [row["val_loss"] for row in result.history] == pytest.approx(losses, rel=1e-5)
    test_loss = reference.compute_dataset_loss(scenario, result.model, task.loss, reference.TEST_SET)
    assert result.test["loss"] == pytest.approx(test_loss, rel=1e-5)
    if scenario.model != "actnorm plain flag":  # Its `is_initialized` is not in the state_dict.
        model, (_, loss) = create_task(scenario, weight_seed=1).model, copies[result.best_epoch - 1]
        model.load_state_dict(torch.load(result.best_path, weights_only=True))
        best_loss = reference.compute_dataset_loss(scenario, model, loss, reference.VAL_SET)
        assert result.best_score == pytest.approx(best_loss, rel=1e-5)


def verify_release(scenario):
    threads, processes = set(threading.enumerate()), set(multiprocessing.active_children())
    stopper, task = EarlyStopping(patience=None, average=scenario.average), create_task(scenario)
    model_reference = weakref.ref(task.model)
    gc.disable()
    try:
        fit(task, stopper, **create_options(scenario))
        del task
        is_model_freed = model_reference() is None
        assert set(multiprocessing.active_children()) <= processes
        for thread in set(threading.enumerate()) - threads:
            thread.join(timeout=2)  # The feeder thread of a closed queue exits asynchronously.
        assert set(threading.enumerate()) <= threads
    finally:
        gc.enable()
    assert is_model_freed, "The model outlives its task and result with the garbage collector disabled."
    assert stopper.best_score is not None


def capture_outcome(result):
    history = [{key: row[key] for key in row if "seconds" not in key} for row in result.history]
    outcome = {name: getattr(result, name) for name in ("reason", "best_epoch", "best_score", "test")}
    weights = {
        "weights": result.model.state_dict(),
        "best.pt": torch.load(result.best_path, weights_only=True),
    }
    return reference.flatten_state(outcome | weights | {"history": history})


@cache
def capture_uninterrupted_run(scenario):
    result, states, _ = run_fit(scenario, create_task(scenario))
    return capture_outcome(result), states


def verify_resume(scenario, ending, last_step):
    """End a run at `last_step`, or for "max_epochs" at the last validation before it, and resume it."""

    def attach_fault(trainer, _):
        @trainer.on(Events.ITERATION_COMPLETED(once=last_step))
        def inject_fault():
            if ending == "exception":
                raise RuntimeError("injected fault")
            signal.raise_signal(signal.SIGINT)

    expected_outcome, expected_states = capture_uninterrupted_run(scenario)
    run_dir, validated_epoch = mkdtemp(dir="."), (last_step - 1) // STEPS_PER_EPOCH
    if ending == "max_epochs":
        validated_epoch = max(validated_epoch, 1)
    options = {"max_epochs": validated_epoch} if ending == "max_epochs" else {"handlers": [attach_fault]}
    with pytest.raises(RuntimeError, match="injected fault") if ending == "exception" else nullcontext():
        run_fit(scenario, create_task(scenario), run_dir=run_dir, **options)
    saved_step = last_step if ending == "sigint" else validated_epoch * STEPS_PER_EPOCH
    # Different initial weights must not matter, unless no state was saved and the run restarts.
    task = create_task(scenario, weight_seed=saved_step)
    result, states, _ = run_fit(scenario, task, run_dir=run_dir, resume=True)
    assert list(states) == list(range(saved_step + 1, STEP_COUNT + 1))
    for step, state in states.items():
        assert_same_state(state, expected_states[step], f"step {step}")
    assert_same_state(capture_outcome(result), expected_outcome, "result")


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize(
    "verify", [verify_non_interference, verify_forward_calls, verify_scores, verify_release]
)
def test_invariant_holds(verify, name):
    verify(SCENARIOS[name])


@pytest.mark.parametrize("data", ["workers", "persistent workers"])
def test_fit_releases_workers(data):
    verify_release(Scenario(data=data))


@pytest.mark.parametrize(
    "name", [name for name in SCENARIOS if not name.startswith(("eval_", "has_", "clip_"))]
)
@pytest.mark.parametrize("ending", ENDINGS)
def test_resumed_run_equals_uninterrupted_run(ending, name, received_signals):
    verify_resume(SCENARIOS[name], ending, last_step=STEPS_PER_EPOCH + 2)


@pytest.mark.parametrize("last_step", range(1, STEP_COUNT + 1))
def test_resume_after_sigint_at_any_step(last_step, received_signals):
    verify_resume(Scenario("dropout and batch norm", data="shuffling loader"), "sigint", last_step)
    assert received_signals == [signal.SIGINT]


@settings(max_examples=SCENARIO_COUNT, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=True))
def test_invariants_hold_in_combination(received_signals, generator):
    fields = {name: generator.choice(values) for name, values in FIELD_VALUES.items()}
    scenario = Scenario(**fields, seed=generator.randrange(100))
    ending, last_step = generator.choice(ENDINGS), generator.randint(1, STEP_COUNT)
    note(f"{scenario}, {ending=}, {last_step=}")
    for verify in (verify_non_interference, verify_forward_calls, verify_scores, verify_release):
        verify(scenario)
    verify_resume(scenario, ending, last_step)
