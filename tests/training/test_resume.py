import itertools
import random
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ignite.engine import Events
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils import data

from ignite_es import EarlyStopping, Plateau, UsageError
from ignite_es.rules import Patience, TimeLimit, Trend
from tests.helpers import (
    add_step_hook,
    assert_same,
    assert_same_run,
    create_event_handler,
    create_samples,
    load,
    override_validation_loss,
    quick_fit,
    raise_error,
    small_task,
)

pytestmark = pytest.mark.usefixtures("received_signals")


def raise_sigint():
    signal.raise_signal(signal.SIGINT)


def create_interrupt_handler(step):
    return create_event_handler(Events.ITERATION_COMPLETED(once=step), raise_sigint)


def create_task_with_step_hook(callback):
    return add_step_hook(small_task(), callback)


class NoisyDataset(data.Dataset):
    """Simulates augmentation by sampling from the global Python, NumPy and torch RNGs."""

    def __init__(self, sample_count):
        self.x, self.y = create_samples(sample_count)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + (random.random() + np.random.rand() + torch.rand(6)) / 9, self.y[index]


class ShuffledIterable(data.IterableDataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return map(NoisyDataset(100).__getitem__, self.generator.permutation(100))


def create_seeded_generator():
    return torch.Generator().manual_seed(5)


TRAINING_DATA = {
    "tensors": lambda: create_samples(100),
    "dataset": lambda: NoisyDataset(100),
    "no partial batch": lambda: data.DataLoader(
        NoisyDataset(112), 16, shuffle=True, generator=create_seeded_generator()
    ),
    "weighted": lambda: data.DataLoader(
        NoisyDataset(100),
        16,
        sampler=data.WeightedRandomSampler([1] * 100, 100, generator=create_seeded_generator()),
    ),
    "workers": lambda: data.DataLoader(
        NoisyDataset(100), 16, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "iterable dataset": ShuffledIterable,
}


@pytest.mark.parametrize("train", TRAINING_DATA.values(), ids=TRAINING_DATA)
def test_resume_from_any_step_matches_uninterrupted_run(train):
    def create_task():
        return small_task(
            train=train(), val=NoisyDataset(20), scheduler=lambda o: schedulers.StepLR(o, 1, 0.9)
        )

    for step in (3, 5, 7, 8, 14, 20):
        stopped = quick_fit(
            create_task, run_dir="run", resume=True, handlers=[create_interrupt_handler(step)]
        )
        assert stopped.reason == "interrupted"
        assert load("run/last.pt")["ranks"][0]["epochs"]["steps"] == step
    assert_same_run(quick_fit(create_task, run_dir="run", resume=True), quick_fit(create_task))


@pytest.mark.parametrize("options", [{}, {"eval_every": 2}, {"eval_every_steps": 4}, {"validate_on": "cpu"}])
def test_raising_max_epochs_on_resume_matches_single_run(options):
    options = options | {"average": True}
    quick_fit(run_dir="run", max_epochs=3, **options)
    steps = []
    create_task = partial(create_task_with_step_hook, steps.append)
    resumed = quick_fit(create_task, run_dir="run", max_epochs=3, resume=True, **options)
    assert not steps
    assert_same_run(resumed, quick_fit(max_epochs=3, **options))
    extended = quick_fit(create_task, run_dir="run", max_epochs=6, resume=True, **options)
    assert len(steps) == 21
    assert_same_run(extended, quick_fit(max_epochs=6, **options))


def test_validation_does_not_affect_training_state():
    results = [quick_fit(lambda: small_task(val=NoisyDataset(20)), eval_every=every) for every in (1, 2)]
    assert_same(*(load(result.run_dir / "last.pt")["shared"]["task"] for result in results))


@pytest.mark.parametrize("options", [{}, {"eval_every_steps": 3}, {"validate_on": "cpu", "average": True}])
def test_stopped_run_continues_only_with_higher_patience(options):
    options = options | {"max_epochs": 50}
    stopped = quick_fit(patience=2, run_dir="run", **options)
    steps = []
    resumed = quick_fit(
        partial(create_task_with_step_hook, steps.append), 2, run_dir="run", resume=True, **options
    )
    assert (steps, resumed.reason) == ([], "patience")
    assert_same(resumed.to_dict(), stopped.to_dict())
    assert_same_run(
        quick_fit(patience=6, run_dir="run", resume=True, **options), quick_fit(patience=6, **options)
    )


def test_wait_count_persists_across_restart_after_every_check():
    scores = override_validation_loss([0.5, 0.6, 0.7, 0.8, 0.9])
    for check in (1, 2, 3, 4):
        with pytest.raises(RuntimeError, match="on purpose"):
            quick_fit(
                patience=3,
                max_epochs=9,
                resume=True,
                handlers=[scores, create_event_handler(Events.EPOCH_COMPLETED, raise_error)],
            )
        (last_path,) = Path("runs").rglob("last.pt")
        assert load(last_path)["stopper"]["decider"]["rule"]["misses"] == check - 1
    result = quick_fit(patience=3, max_epochs=9, resume=True, handlers=[scores])
    assert (result.reason, result.stopped_epoch, result.best_epoch) == ("patience", 4, 1)


def test_interrupted_validation_is_repeated_on_resume():
    def interrupt_third_validation(_, evaluator):
        validation_numbers = itertools.count(1)
        evaluator.add_event_handler(Events.STARTED, lambda: next(validation_numbers) == 3 and raise_sigint())

    for options in (
        {"average": True},
        {"eval_every_steps": 5},
        {"eval_every_steps": 7},
        {"eval_every": 2, "max_epochs": 5},
    ):
        stopped = quick_fit(handlers=[interrupt_third_validation], **options)
        assert (stopped.reason, len(stopped.history)) == ("interrupted", 2)
        assert_same_run(quick_fit(run_dir=stopped.run_dir, resume=True, **options), quick_fit(**options))


def test_elapsed_time_accumulates_across_resumes():
    first = quick_fit(stopping=EarlyStopping(rule=TimeLimit(1000)), run_dir="run")
    state = load("run/last.pt")
    assert 0 < state["stopper"]["decider"]["seconds"] <= first.train_seconds
    state["stopper"]["decider"]["seconds"] = 1000 - 1e-6
    torch.save(state, "run/last.pt")
    result = quick_fit(stopping=EarlyStopping(rule=TimeLimit(1000)), run_dir="run", resume=True, max_epochs=9)
    assert (result.reason, result.stopped_epoch) == ("time_limit", 5)


def test_numpy_learning_rate_is_checkpointed():
    def create_task():
        return small_task(scheduler=lambda o: schedulers.LambdaLR(o, lambda epoch: np.cos(epoch / 9)))

    quick_fit(create_task, run_dir="run", max_epochs=2)
    assert_same_run(quick_fit(create_task, run_dir="run", resume=True), quick_fit(create_task))


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (
            {"model": nn.Sequential(nn.Linear(6, 3))},
            {},
            r"model's 0.weight was \[24, 6\], and is now \[3, 6\]",
        ),
        ({"train": create_samples(99)}, {}, r"train_data was \[100, 6\], \[100\], and is now \[99, 6\]"),
        ({"lr": 0.5}, {}, "lr was 0.03"),
        ({}, {"average": True}, "average was False"),
        ({}, {"stopping": EarlyStopping(monitor="accuracy")}, "monitor was None"),
    ],
)
def test_changed_settings_are_rejected_and_run_is_unchanged(overrides, options, message):
    quick_fit(run_dir="run")
    with pytest.raises(UsageError, match=message):
        quick_fit(lambda: small_task(**overrides), run_dir="run", resume=True, **options)
    assert_same_run(quick_fit(run_dir="run", resume=True), quick_fit())


def test_resume_without_run_dir_selects_latest_matching_run():
    _, latest, other = quick_fit(), quick_fit(), quick_fit(seed=1)
    assert quick_fit(resume=True, max_epochs=5).run_dir == latest.run_dir
    assert quick_fit(resume=True, seed=2).run_dir not in (latest.run_dir, other.run_dir)


OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "eval_every": st.just(2),
        "eval_every_steps": st.sampled_from([5, 7]),
        "val_subset": st.sampled_from([10, 0.5]),
        "validate_on": st.just("cpu"),
        "average": st.just(True),
        "plateau": st.sampled_from([True, Plateau(1, rewind=True)]),
        "refit": st.just(True),
        "precision": st.just("bfloat16"),
        "channels_last": st.just(True),
    },
)
STOPPING = st.fixed_dictionaries(
    {
        "rule": st.sampled_from(
            [Patience(2), Trend(), Patience(2, smoothing=0.5) & Patience(1, monitor="accuracy")]
        )
    },
    optional={"monitor": st.just("accuracy"), "warmup": st.just(1), "in_memory": st.just(False)},
)
SCHEDULERS = [None, lambda o: schedulers.ExponentialLR(o, 0.9), lambda o: schedulers.OneCycleLR(o, 0.1, 99)]
CONFLICTS = [{"eval_every", "eval_every_steps"}, {"validate_on", "plateau"}]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    OPTIONS,
    STOPPING,
    st.sampled_from(SCHEDULERS),
    st.sampled_from([0.3, create_samples(30, 1)]),
    st.integers(1, 45),
)
def test_option_combinations_resume_exactly_or_are_rejected(options, stopping, scheduler, val, step):
    def run_fit(interrupted_step=None, **extra_options):
        def create_task():
            task = small_task(scheduler=scheduler, val=val)
            return add_step_hook(task, lambda index: index == interrupted_step and raise_sigint())

        return quick_fit(
            create_task, stopping=EarlyStopping(**stopping), max_epochs=9, **options, **extra_options
        )

    cannot_refit = scheduler is SCHEDULERS[2] or getattr(options.get("plateau"), "rewind", False)
    if any(pair <= options.keys() for pair in CONFLICTS) or ("refit" in options and cannot_refit):
        with pytest.raises(UsageError, match=r"not both|Drop one|Turn \w+ off"):
            run_fit()
        return
    uninterrupted = run_fit()
    assert uninterrupted.test is not None and (uninterrupted.refit is not None) == ("refit" in options)
    assert_same_run(
        run_fit(run_dir=run_fit(step).run_dir, resume=True),
        uninterrupted,
    )


def test_layers_unfrozen_by_handler_stay_unfrozen_on_resume():
    def run_fit(**options):
        task = small_task()
        first_layer, head = task.model[0].requires_grad_(False), task.model[-1]
        task.optimizer = torch.optim.Adam(head.parameters(), 0.03)

        def unfreeze():
            task.optimizer.add_param_group({"params": first_layer.requires_grad_().parameters(), "lr": 0.01})

        return quick_fit(
            task, handlers=[create_event_handler(Events.EPOCH_STARTED(once=2), unfreeze)], **options
        )

    torch.manual_seed(0)
    run_fit(run_dir="run", max_epochs=2)
    resumed = run_fit(run_dir="run", resume=True)
    torch.manual_seed(0)
    assert_same_run(resumed, run_fit())


@pytest.mark.parametrize("is_fraction", [True, False])
def test_dataset_generator_is_restored_inside_wrappers(is_fraction):
    class JitteredDataset(NoisyDataset):
        def __init__(self, sample_count):
            super().__init__(sample_count)
            self.generator = np.random.default_rng(0)

        def __getitem__(self, index):
            return self.x[index] + self.generator.random(), self.y[index]

    def create_task():
        return small_task(
            train=data.ConcatDataset([JitteredDataset(100)]), val=0.2 if is_fraction else JitteredDataset(20)
        )

    quick_fit(create_task, run_dir="run", max_epochs=2)
    assert_same_run(quick_fit(create_task, run_dir="run", resume=True), quick_fit(create_task))


class NumPyStateLinear(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.step_count = np.zeros(1)

    def forward(self, x):
        self.step_count += self.training
        return super().forward(x) * (1 + self.step_count.item() / 10)

    def get_extra_state(self):
        return {"step_count": self.step_count}

    def set_extra_state(self, state):
        self.step_count = state["step_count"]


def test_numpy_extra_state_is_resumed():
    def run_fit(**options):
        return quick_fit(lambda: small_task(NumPyStateLinear()), **options)

    run_fit(run_dir="run", max_epochs=2)
    assert_same(run_fit(run_dir="run", resume=True).history, run_fit().history)


def test_state_that_cannot_be_saved_is_named_in_a_warning():
    def create_task():
        factors = itertools.cycle([1.0, 1.1, 1.2])
        return small_task(forward=lambda model, x: model(x) * (next(factors) if model.training else 1))

    quick_fit(create_task, run_dir="run", max_epochs=2)
    with pytest.warns(UserWarning, match="not restored: the task's forward.factors"):
        quick_fit(create_task, run_dir="run", resume=True)
