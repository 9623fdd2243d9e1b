"""Settings and state that only the user's own code refers to: in closures, hooks and library objects."""

import functools
import itertools
import os
import random
import time
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_evaluator
from ignite.handlers import (
    EMAHandler,
    PiecewiseLinear,
    PiecewiseLinearStateScheduler,
    create_lr_scheduler_with_warmup,
)
from ignite.metrics import RunningAverage
from scipy import sparse, stats
from scipy.stats import qmc
from torch import nn
from torch.nn.utils import prune
from torch.utils import data

from ignite_es import UsageError
from tests.helpers import (
    DEVICE,
    assert_same,
    create_event_handler,
    create_samples,
    network,
    quick_fit,
    small_task,
)
from tests.training.test_resume import create_interrupt_handler

X, Y = create_samples(100)


def create_step(transform=lambda x: x, after_update=lambda: None):
    def step(model, batch, optimizer):
        loss = F.cross_entropy(model(transform(batch[0])), batch[1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        after_update()
        return loss

    return step


def create_scheduler_task(variant=0):
    task = small_task()
    scheduler = torch.optim.lr_scheduler.StepLR(task.optimizer, 3, 0.9 - variant / 2)
    task.step = create_step(after_update=lambda: scheduler.step())
    return task


def create_hook_task(variant=0):
    task, step_count = small_task(), 0

    def scale_output(module, inputs, output):
        nonlocal step_count
        step_count += module.training
        return output * (1 + (variant + 1) / step_count) if module.training else output

    task.model[0].register_forward_hook(scale_output)
    return task


def create_function_attribute_task():
    def add_noise(x):
        add_noise.call_count = getattr(add_noise, "call_count", 0) + 1
        return x + torch.randn_like(x) / add_noise.call_count

    return small_task(step=create_step(add_noise))


def create_accumulating_task():
    step_count = 0

    def step(model, batch, optimizer):
        nonlocal step_count
        (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
        if (step_count := step_count + 1) % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return small_task(step=step)


def create_sampler_task():
    sampler = data.WeightedRandomSampler(torch.ones(100), 100)
    step = create_step(after_update=lambda: sampler.weights.add_(torch.rand(100)))
    return small_task(train=data.DataLoader(data.TensorDataset(X, Y), 16, sampler=sampler), step=step)


class DelegatingLookahead(torch.optim.Optimizer):
    def __init__(self, base):
        self.base, self.param_groups, self.defaults = base, base.param_groups, base.defaults
        self.state = defaultdict(dict)

    def state_dict(self):
        return self.base.state_dict()

    def load_state_dict(self, state_dict):
        self.base.load_state_dict(state_dict)

    def zero_grad(self):
        self.base.zero_grad()

    def step(self):
        self.base.step()
        for parameter in self.param_groups[0]["params"]:
            slow_weights = self.state[parameter].setdefault("slow_weights", parameter.data.clone())
            parameter.data.copy_(slow_weights.lerp_(parameter.data, 0.5))


def create_lookahead_task():
    model = network()
    return small_task(model, optimizer=DelegatingLookahead(torch.optim.Adam(model.parameters(), 0.03)))


class LazyHookLinear(nn.Linear):
    is_hooked = False

    def forward(self, x):
        if not self.is_hooked:
            self.weight.register_hook(lambda gradient: gradient.sign())
            self.is_hooked = True
        return super().forward(x)


def create_lazy_hook_task():
    return small_task(LazyHookLinear(6, 3))


def create_sobol_task():
    engine = torch.quasirandom.SobolEngine(6, scramble=True, seed=1)
    return small_task(step=create_step(lambda x: x + engine.draw(len(x))))


def create_hypercube_task():
    sampler = qmc.LatinHypercube(6, seed=1)
    return small_task(step=create_step(lambda x: x + torch.from_numpy(sampler.random(len(x))).float()))


def create_sparse_dataset_task():
    matrix = sparse.dok_matrix(np.eye(100))
    return small_task(train=RareFlipDataset(0.1), step=create_step(lambda x: x + ((1, 1) in matrix)))


def create_timed_task():
    start_time, job_id = time.time(), time.time_ns()

    def log_progress():
        elapsed_seconds = time.time() - start_time
        print(job_id, elapsed_seconds)

    return small_task(step=create_step(after_update=log_progress))


@pytest.mark.parametrize(
    "create_task",
    [
        create_scheduler_task,
        create_hook_task,
        create_function_attribute_task,
        create_accumulating_task,
        create_sampler_task,
        create_lookahead_task,
        create_lazy_hook_task,
        create_sobol_task,
        create_hypercube_task,
        create_sparse_dataset_task,
        create_timed_task,
    ],
)
@pytest.mark.parametrize("step", [3, 14])
@pytest.mark.filterwarnings("error:The resumed run may differ")
def test_user_state_is_resumed(create_task, step, received_signals):
    quick_fit(create_task, run_dir="run", handlers=[create_interrupt_handler(step)])
    assert_same(quick_fit(create_task, run_dir="run", resume=True).history, quick_fit(create_task).history)


def create_keyword_task(variant):
    config = {"scale": 2, "p": variant / 2}
    return small_task(step=create_step(lambda x: config["scale"] * drop_inputs(x, **config)))


def drop_inputs(x, scale, p):
    return F.dropout(x, p)


def create_constructor_task(variant):
    class Noise:
        def __init__(self):
            self.std = variant

        def __call__(self, x):
            return x + self.std * torch.randn_like(x)

    return small_task(step=create_step(lambda x: Noise()(x)))


def create_task_with_offset(holder, read_offset):
    return small_task(step=create_step(lambda x: x + read_offset(holder)))


class RareFlipDataset(data.Dataset):
    def __init__(self, probability):
        self.probability = probability

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return -X[index] if torch.rand(()) < self.probability else X[index], Y[index]


SWEEPS = {
    "scheduler": create_scheduler_task,
    "hook": create_hook_task,
    "keywords": create_keyword_task,
    "constructor": create_constructor_task,
    "series": lambda n: create_task_with_offset(pd.Series({"offset": n}), lambda row: row["offset"]),
    "distribution": lambda n: create_task_with_offset(torch.distributions.Normal(n, 1), lambda d: d.sample()),
    "scipy": lambda n: create_task_with_offset(stats.norm(n), lambda d: float(d.rvs())),
    "table": lambda n: create_task_with_offset(
        pd.DataFrame({"a": [n]}), lambda table: float(table.iloc[0, 0])
    ),
    "second loader": lambda n: create_task_with_offset(
        data.DataLoader(data.TensorDataset(X + n), 8), lambda loader: next(iter(loader))[0].mean()
    ),
    "initializer": lambda n: small_task(nn.Sequential(*[nn.Linear(6, 3) for _ in range(1 + n)][-1:])),
    "library hook": lambda n: small_task(nn.utils.spectral_norm(nn.Linear(6, 3), n_power_iterations=1 + n)),
    "batch sampler": lambda n: small_task(
        train=data.DataLoader(
            data.TensorDataset(X, Y), batch_sampler=data.BatchSampler(range(100), 16 + n, False)
        )
    ),
    "cached function": lambda n: create_task_with_offset(functools.cache(lambda: n), lambda read: read()),
    "dataset": lambda n: small_task(train=RareFlipDataset(1e-4 * (1 + n))),
    "frozen mode": lambda n: small_task(
        nn.Sequential(network().requires_grad_(False).train(n == 0), nn.Linear(3, 3))
    ),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_changed_setting_is_another_experiment(name):
    for _ in range(2):
        quick_fit(partial(SWEEPS[name], 0), run_dir="run", resume=True, max_epochs=1)
    with pytest.raises(UsageError, match="there is a change in"):
        quick_fit(partial(SWEEPS[name], 1), run_dir="run", resume=True)


def test_reassigned_variable_that_training_had_changed_is_another_experiment():
    def anneal(x):
        nonlocal temperature
        temperature *= 0.9
        return x / temperature

    step, temperature = create_step(anneal), 1.0
    quick_fit(partial(small_task, step=step), run_dir="run", max_epochs=1)
    temperature = 5.0
    with pytest.raises(UsageError, match="temperature"):
        quick_fit(partial(small_task, step=step), run_dir="run", resume=True)


def test_stored_process_id_becomes_that_of_the_resuming_process(monkeypatch):
    class Noise:
        owner_pid, call_count = None, 0

        def __call__(self, x):
            if self.owner_pid != os.getpid():
                self.owner_pid, self.call_count = os.getpid(), 0
            self.call_count += 1
            return x + torch.randn_like(x) / self.call_count

    def create_task():
        return small_task(step=create_step(Noise()))

    expected = quick_fit(create_task)
    quick_fit(create_task, run_dir="run", max_epochs=2)
    monkeypatch.setattr(os, "getpid", lambda: 1)
    assert_same(quick_fit(create_task, run_dir="run", resume=True).history, expected.history)


def test_dict_order_does_not_block_resume():
    for weights in ({"a": 1, "b": 2}, {"b": 2, "a": 1}):
        task = partial(create_task_with_offset, weights, lambda values: sum(values.values()))
        assert quick_fit(task, run_dir="run", resume=True, max_epochs=1).best_check == 1


def test_inspected_tensors_stay_resizable():
    noise = torch.zeros(1)
    task = small_task(step=create_step(lambda x: x + noise.to(x.device).resize_(x.shape).normal_()))
    task.model.register_buffer("minimum", torch.zeros(1, dtype=torch.long))
    quick_fit(task, device="cpu")
    assert task.model.minimum.resize_(99).shape == (99,)


class LazyNoiseCollator:
    """Like the seeded collators of transformers, it creates its generator on first use."""

    def __init__(self, create_generator):
        self.create_generator, self.generator = create_generator, None

    def __call__(self, samples):
        self.generator = self.generator or self.create_generator(3)
        x, y = data.default_collate(samples)
        is_torch = isinstance(self.generator, torch.Generator)
        return x + (torch.rand((), generator=self.generator) if is_torch else self.generator.random()), y


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    "create_generator",
    [
        lambda seed: torch.Generator().manual_seed(seed),
        np.random.default_rng,
        np.random.RandomState,
        random.Random,
    ],
)
@pytest.mark.filterwarnings("error:The resumed run may differ")
def test_lazily_created_generator_is_fixed_for_validation_and_resumed(create_generator, is_shared):
    def create_task():
        collators = [LazyNoiseCollator(create_generator) for _ in range(2)]
        train, val = (
            data.DataLoader(data.TensorDataset(X, Y), 16, collate_fn=collators[i]) for i in (0, not is_shared)
        )
        return small_task(nn.Linear(6, 3), lr=0, train=train, val=val)

    expected = quick_fit(create_task)
    assert len({row["val_loss"] for row in expected.history}) == 1
    assert len({row["train_loss"] for row in expected.history}) == 4
    quick_fit(create_task, run_dir="run", max_epochs=2)
    assert_same(quick_fit(create_task, run_dir="run", resume=True).history, expected.history)


def test_seeded_transformers_collator_is_resumed():
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    samples = [[2, *(5 + (row * column) % 8 for column in range(12)), 3] for row in range(32)]

    def create_task():
        train, val = (
            data.DataLoader(
                samples, 16, collate_fn=transformers.DataCollatorForLanguageModeling(tokenizer, seed=3)
            )
            for _ in range(2)
        )
        return small_task(
            nn.Embedding(13, 13),
            forward=lambda model, inputs: model(inputs["input_ids"]).transpose(1, 2),
            **{"train": train, "val": val, "test": None, "metrics": {}},
        )

    quick_fit(create_task, run_dir="run", max_epochs=2)
    assert_same(quick_fit(create_task, run_dir="run", resume=True).history, quick_fit(create_task).history)


def train_in_two_stages(first_lr, **options):
    torch.manual_seed(0)
    model = network()
    quick_fit(small_task(model, first_lr), run_dir=False, max_epochs=2)
    torch.seed()  # The new head differs by chance, which does not matter.
    return quick_fit(small_task(nn.Sequential(model, nn.Linear(3, 3)), 0.01), run_dir="second", **options)


def test_second_stage_resumes_only_after_the_same_first_stage():
    train_in_two_stages(0.1, max_epochs=2)
    with pytest.raises(UsageError, match="there is a change in the model's"):
        train_in_two_stages(0.2, resume=True)
    assert train_in_two_stages(0.1, resume=True).stopped_epoch == 4


def test_resumed_stages_do_not_hide_a_change_in_the_first():
    def train_stages(first_lr):
        torch.manual_seed(0)
        model = network()
        return [
            quick_fit(small_task(model, lr), resume=True, max_epochs=2).run_dir for lr in (first_lr, 0.01)
        ]

    with warnings.catch_warnings(action="ignore"):
        run_dirs = train_stages(0.1)
        assert train_stages(0.1) == run_dirs and set(train_stages(0.2)).isdisjoint(run_dirs)


def test_large_integer_tensor_that_training_replaces_is_resumed():
    def create_task():
        offsets = torch.zeros(200_000, dtype=torch.long)

        def resample():
            nonlocal offsets
            offsets = torch.randint(3, offsets.shape)

        return small_task(step=create_step(lambda x: x + offsets[:6].to(x.device), resample))

    quick_fit(create_task, run_dir="run", max_epochs=2)
    assert_same(quick_fit(create_task, run_dir="run", resume=True).history, quick_fit(create_task).history)


@pytest.mark.parametrize("step", [7, 10, 17])
@pytest.mark.parametrize("options", [{}, {"average": True, "eval_every_steps": 5}])
def test_epoch_started_handlers_take_effect_once_per_epoch(step, options, received_signals):
    def run_fit(*handlers, **run_options):
        torch.manual_seed(0)
        model = network()
        optimizer = torch.optim.Adam(model[4].parameters(), 0.03)

        def attach_schedule(trainer, _):
            @trainer.on(Events.EPOCH_STARTED)
            def update_groups():
                if trainer.state.epoch == 2:
                    optimizer.add_param_group({"params": model[0].parameters()})
                optimizer.param_groups[-1]["lr"] /= 2

        task = small_task(model, optimizer=optimizer)
        return quick_fit(task, handlers=[attach_schedule, *handlers], **options, **run_options)

    run_fit(create_interrupt_handler(step), run_dir="run")
    assert_same(run_fit(run_dir="run", resume=True).history, run_fit().history)


def attach_piecewise_schedule(trainer, optimizer):
    scheduler = PiecewiseLinear(optimizer, "lr", [(0, 0.01), (8, 0.05), (28, 0.0)])
    trainer.add_event_handler(Events.ITERATION_STARTED, scheduler)


def attach_warm_up_schedule(trainer, optimizer):
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    trainer.add_event_handler(Events.EPOCH_STARTED, create_lr_scheduler_with_warmup(decay, 0.001, 2))


def attach_state_schedule(trainer, optimizer):
    PiecewiseLinearStateScheduler([(0, 0.05), (4, 0.0)], "lr", create_new=True).attach(
        trainer, Events.EPOCH_STARTED
    )
    trainer.on(Events.ITERATION_STARTED)(lambda: optimizer.param_groups[0].update(lr=trainer.state.lr))


def attach_initializer(trainer, optimizer):
    trainer.on(Events.STARTED)(lambda: nn.init.normal_(optimizer.param_groups[0]["params"][0]))


def attach_torch_schedule(trainer, optimizer):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())


@pytest.mark.parametrize(
    "attach",
    [
        attach_piecewise_schedule,
        attach_state_schedule,
        attach_initializer,
        attach_warm_up_schedule,
        attach_torch_schedule,
    ],
)
@pytest.mark.parametrize("step", [3, 14, 17])
@pytest.mark.filterwarnings("error:The resumed run may differ")
def test_run_with_handlers_resumes_exactly(attach, step, received_signals):
    def run_fit(*handlers, **options):
        torch.manual_seed(0)
        task = small_task()
        return quick_fit(
            task, handlers=[lambda trainer, _: attach(trainer, task.optimizer), *handlers], **options
        )

    run_fit(create_interrupt_handler(step), run_dir="run")
    assert_same(run_fit(run_dir="run", resume=True).history, run_fit().history)


def test_same_objects_resume_after_monai_transforms_and_save_pretrained():
    monai, transformers = map(pytest.importorskip, ("monai", "transformers"))
    config = transformers.ResNetConfig(num_channels=1, embedding_size=2, hidden_sizes=[4], depths=[1])
    transform = monai.transforms.Compose([monai.transforms.RandGaussianNoised("pixel_values", 0.5)])
    samples = [{"pixel_values": torch.randn(1, 8, 8), "labels": index % 2} for index in range(8)]
    train, val = (monai.data.Dataset(samples, item) for item in (transform, None))
    model = transformers.ResNetForImageClassification(config)
    task = small_task(model, train=train, val=val, test=None, loss=None, metrics={})
    quick_fit(task, run_dir="run", max_epochs=2)
    model.save_pretrained("exported")
    assert quick_fit(task, run_dir="run", resume=True).stopped_epoch == 4


def test_scheduler_attached_during_training_is_named_in_a_warning():
    def run_fit(**options):
        def attach(trainer, _):
            trainer.on(Events.EPOCH_COMPLETED(once=1))(
                lambda: attach_piecewise_schedule(trainer, task.optimizer)
            )

        torch.manual_seed(0)
        quick_fit(task := small_task(), handlers=[attach], run_dir="run", **options)

    run_fit(max_epochs=2)
    with pytest.warns(UserWarning, match="not restored: the handlers that were attached"):
        run_fit(resume=True)


def count_steps_per_epoch(task, attach):
    steps = [0, *(row["step"] for row in quick_fit(task, handlers=[attach]).history)]
    return [end - start for start, end in itertools.pairwise(steps)]


def test_evaluator_in_a_handler_does_not_change_training():
    def run_fit(is_evaluated):
        torch.manual_seed(0)
        evaluator = create_supervised_evaluator((task := small_task()).model)
        handler = create_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([(X, Y)]))
        return quick_fit(task, handlers=[handler] * is_evaluated).history

    assert_same(run_fit(True), run_fit(False))


def test_epoch_covers_a_dataset_that_a_handler_has_extended():
    subset = data.Subset(data.TensorDataset(X, Y), list(range(32)))
    extend = create_event_handler(Events.EPOCH_STARTED(once=3), lambda: subset.indices.extend(range(32, 96)))
    assert count_steps_per_epoch(small_task(train=data.DataLoader(subset, 16)), extend) == [2, 2, 6, 6]


@pytest.mark.parametrize(("skips_event", "expected"), [(False, [7, 2, 7, 7]), (True, [7, 9, 7])])
def test_epoch_after_terminate_epoch_is_complete(skips_event, expected):
    def attach(trainer, _):
        trainer.on(Events.ITERATION_COMPLETED(once=9))(lambda: trainer.terminate_epoch(skips_event))

    assert count_steps_per_epoch(small_task(), attach) == expected


@pytest.mark.parametrize("event", [Events.STARTED, Events.EPOCH_STARTED(once=2), Events.EPOCH_COMPLETED])
def test_set_data_is_rejected(event):
    with pytest.raises(UsageError, match="set_data"):
        quick_fit(handlers=[lambda trainer, _: trainer.on(event)(lambda: trainer.set_data([(X, Y)]))])


def attach_pruning(trainer, task):
    @trainer.on(Events.EPOCH_STARTED(once=2))
    def prune_weights():
        prune.remove(prune.l1_unstructured(task.model[0], "weight", 0.5), "weight")


def attach_hard_example_mining(trainer, task):
    @trainer.on(Events.EPOCH_STARTED)
    def update_sampler():
        task.train.sampler.weights = task.model[0](X.to(DEVICE)).detach().cpu().abs().sum(1).double()


def attach_ema_teacher(trainer, task):
    handler = EMAHandler(task.model, momentum=0.3)
    handler.attach(trainer)

    @trainer.on(Events.EPOCH_COMPLETED)
    def copy_teacher():
        task.model.load_state_dict(handler.ema_model.state_dict())


def attach_state_counter(trainer, task):
    trainer.state.decay_count = 0

    @trainer.on(Events.EPOCH_STARTED)
    def decay_lr():
        trainer.state.decay_count += 1
        task.optimizer.param_groups[0]["lr"] = 0.1 / trainer.state.decay_count


def attach_running_average(trainer, task):
    RunningAverage(output_transform=lambda loss: loss).attach(trainer, "mean_loss")

    @trainer.on(Events.ITERATION_COMPLETED)
    def set_lr():
        task.optimizer.param_groups[0]["lr"] = trainer.state.metrics["mean_loss"] / 50


def fit_with_handler(attach, *handlers, **options):
    torch.manual_seed(0)
    sampler = data.WeightedRandomSampler(torch.ones(100), 100)
    task = small_task(train=data.DataLoader(data.TensorDataset(X, Y), 16, sampler=sampler))
    return quick_fit(task, handlers=[lambda trainer, _: attach(trainer, task), *handlers], **options)


@pytest.mark.parametrize(
    "attach",
    [
        attach_pruning,
        attach_hard_example_mining,
        attach_ema_teacher,
        attach_state_counter,
        attach_running_average,
    ],
)
@pytest.mark.parametrize("step", [10, 17])
@pytest.mark.filterwarnings("error:The resumed run may differ")
def test_handler_that_changes_the_task_resumes_exactly(attach, step, received_signals):
    fit_with_handler(attach, create_interrupt_handler(step), run_dir="run")
    assert_same(
        fit_with_handler(attach, run_dir="run", resume=True).history, fit_with_handler(attach).history
    )


def attach_late_hook(trainer, task):
    trainer.on(Events.EPOCH_STARTED(once=2))(lambda: task.model[0].weight.register_hook(lambda grad: -grad))


def attach_layer_swap(trainer, task):
    trainer.on(Events.EPOCH_STARTED(once=2))(lambda: task.model.add_module("2", nn.Tanh()))


def attach_counter(trainer, task):
    step_count = 0

    @trainer.on(Events.ITERATION_COMPLETED)
    def decay_lr():
        nonlocal step_count
        step_count += 1
        task.optimizer.param_groups[0]["lr"] = 0.1 / step_count


@pytest.mark.parametrize(
    ("attach", "name"),
    [(attach_late_hook, "hooks"), (attach_layer_swap, "layers"), (attach_counter, "decay_lr.step_count")],
)
def test_lost_state_of_a_handler_is_named_in_a_warning(attach, name):
    fit_with_handler(attach, run_dir="run", max_epochs=3)
    with pytest.warns(UserWarning, match=f"not restored: .*{name}"):
        fit_with_handler(attach, run_dir="run", resume=True)


def test_changed_handler_is_named_in_a_warning():
    def run_fit(epoch):
        def attach(trainer, _):
            trainer.on(Events.EPOCH_STARTED(once=epoch))(lambda: None)

        quick_fit(handlers=[attach], run_dir="run", resume=True, max_epochs=1)

    with warnings.catch_warnings(action="error"):
        run_fit(2)
        run_fit(2)
    with pytest.warns(UserWarning, match="change in fit's handler 1.epoch"):
        run_fit(3)


def test_environment_variable_that_a_step_reads_is_a_setting(monkeypatch):
    task = partial(
        small_task, step=create_step(lambda x: x + float(os.environ["NOISE"]) * ("RANK" in os.environ))
    )
    monkeypatch.setenv("NOISE", "1")
    quick_fit(task, run_dir="run", max_epochs=1)
    monkeypatch.setenv("NOISE", "2")
    with pytest.raises(UsageError, match="NOISE"):
        quick_fit(task, run_dir="run", resume=True)


def test_unknown_library_object_is_named_in_a_warning():
    simulator = type("Simulator", (), {"__module__": "pytest", "offset": 1})()
    task = partial(small_task, step=create_step(lambda x: x + simulator.offset))
    quick_fit(task, run_dir="run", max_epochs=1)
    with pytest.warns(UserWarning, match="not restored: .*simulator"):
        quick_fit(task, run_dir="run", resume=True)


def test_parameter_that_a_handler_has_added_is_named_in_the_refusal():
    def attach(trainer, task):
        trainer.on(Events.EPOCH_STARTED(once=2))(lambda: prune.l1_unstructured(task.model[0], "weight", 0.5))

    fit_with_handler(attach, run_dir="run", max_epochs=3)
    with pytest.raises(UsageError, match=r"added or removed the parameter 0\.weight"):
        fit_with_handler(attach, run_dir="run", resume=True)


@pytest.mark.parametrize(("name", "value"), [("activation", torch.tanh), ("dropout", nn.Dropout(0.5))])
def test_function_or_layer_that_a_step_has_replaced_is_named_in_a_warning(name, value):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(self.dropout(self.activation(x)))

    def create_task():
        model = Model(6, 3)
        model.activation, model.dropout = torch.relu, nn.Dropout(0.1)
        return small_task(model, step=create_step(after_update=lambda: setattr(model, name, value)))

    quick_fit(create_task, run_dir="run", max_epochs=1)
    with pytest.warns(UserWarning, match=f"not restored.*{name}"):
        quick_fit(create_task, run_dir="run", resume=True)


def test_another_seed_of_the_loader_is_another_experiment():
    def create_task(seed):
        generator = torch.Generator().manual_seed(seed)
        return small_task(train=data.DataLoader(data.TensorDataset(X, Y), 16, True, generator=generator))

    quick_fit(partial(create_task, 1), run_dir="run", max_epochs=1)
    with pytest.raises(UsageError, match="generator's seed"):
        quick_fit(partial(create_task, 2), run_dir="run", resume=True)


def test_mean_teacher_with_shared_buffers_resumes_exactly():
    def run_fit(**options):
        torch.manual_seed(0)
        ema = EMAHandler(model := network(), 0.1)

        def step(model, batch, optimizer):
            loss = F.mse_loss(model(batch[0]), ema.ema_model(batch[0]) + 1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss

        return quick_fit(small_task(model, step=step), handlers=[lambda t, _: ema.attach(t)], **options)

    run_fit(run_dir="run", max_epochs=2)
    assert_same(run_fit(run_dir="run", resume=True).history, run_fit().history)


class GrowingSampler(data.Sampler):
    def __init__(self, estimate):
        self.size, self.estimate = 20, estimate

    def set_epoch(self, epoch):
        self.size = 20 * (epoch + 1)

    def __len__(self):
        return self.estimate or self.size

    def __iter__(self):
        return iter(torch.randperm(self.size).tolist())


@pytest.mark.filterwarnings("ignore:.*handler")
@pytest.mark.parametrize("estimate", [None, 10])
@pytest.mark.parametrize("step", [2, 4, 11])
def test_epoch_has_all_batches_whatever_length_the_sampler_reports(estimate, step, received_signals):
    def create_task():
        return small_task(
            train=data.DataLoader(data.TensorDataset(X, Y), 10, sampler=GrowingSampler(estimate))
        )

    quick_fit(create_task, run_dir="run", handlers=[create_interrupt_handler(step)])
    resumed, expected = quick_fit(create_task, run_dir="run", resume=True), quick_fit(create_task)
    assert [row["step"] for row in expected.history] == [2, 6, 12, 20]
    assert_same(resumed.history, expected.history)


class Noise:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, x):
        return x + self.generator.random()


class Records(data.Dataset):
    def __init__(self, labels=Y, augmentations=()):
        self.samples = [(f"{index}.png", label) for index, label in enumerate(labels.tolist())]
        self.augmentations, self.table = list(augmentations), pd.DataFrame(X.numpy())

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        x = torch.tensor(self.table.iloc[index].to_numpy())
        return functools.reduce(lambda x, augment: augment(x), self.augmentations, x), self.samples[index][1]


def test_validation_repeats_with_a_generator_under_any_attribute():
    result = quick_fit(small_task(nn.Linear(6, 3), 0.0, train=Records(augmentations=[Noise()]), val=0.3))
    assert len({row["score"] for row in result.history}) == 1


@pytest.mark.parametrize(
    "options",
    [{"labels": torch.where(torch.arange(100) == 1, (Y + 1) % 3, Y)}, {"augmentations": [nn.Identity()]}],
)
def test_one_changed_label_or_transform_is_another_experiment(options):
    quick_fit(lambda: small_task(train=Records()), run_dir="run", max_epochs=1)
    with pytest.raises(UsageError, match=r"labels|transforms"):
        quick_fit(lambda: small_task(train=Records(**options)), run_dir="run", resume=True)


def test_replaced_table_is_named_in_a_warning():
    dataset = Records()
    handler = create_event_handler(
        Events.EPOCH_COMPLETED, lambda: setattr(dataset, "table", dataset.table * 2)
    )
    quick_fit(lambda: small_task(train=dataset), run_dir="run", max_epochs=2, handlers=[handler])
    with pytest.warns(UserWarning, match=r"not restored.*table|handler") as records:
        quick_fit(lambda: small_task(train=Records()), run_dir="run", resume=True)
    assert any("table" in str(record.message) for record in records)


def test_batch_sampler_drops_no_validation_samples():
    batches = data.BatchSampler(data.SequentialSampler(X), 16, drop_last=True)
    result = quick_fit(small_task(val=data.DataLoader(data.TensorDataset(X, Y), batch_sampler=batches)))
    assert result.best_score == pytest.approx(F.cross_entropy(result.model(X), Y).item())


@pytest.mark.parametrize(
    "convert", [lambda labels: list(map(str, labels)), lambda labels: dict(enumerate(labels))]
)
def test_changed_class_name_or_dict_entry_is_another_experiment(convert):
    def create_task(labels):
        dataset = Records()
        dataset.labels = convert(labels)
        return small_task(train=dataset)

    quick_fit(partial(create_task, [0, 1] * 50), run_dir="run", max_epochs=1)
    with pytest.raises(UsageError, match="labels"):
        quick_fit(partial(create_task, [1, 1] + [0, 1] * 49), run_dir="run", resume=True)
