"""Graphed against eager training, on a GPU or, through test_device.py, on the strict device."""

import copy
import itertools
import random
import signal
import sys
import time
import types
from collections import defaultdict
from contextvars import ContextVar
from functools import partial, wraps

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from ignite.metrics import Accuracy
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset, default_collate

from ignite_es import Plateau, Task, UsageError
from tests.helpers import DEVICE as TEST_DEVICE
from tests.helpers import create_event_handler, create_samples, load, override_validation_loss, quick_fit

IS_STAND_IN = TEST_DEVICE == "strict"
DEVICE = "strict" if IS_STAND_IN else "cuda"
pytestmark = pytest.mark.skipif(not (IS_STAND_IN or torch.cuda.is_available()), reason="needs a GPU")
THIS_MODULE = sys.modules[__name__]
global_value = 0


@pytest.fixture(autouse=True)
def graph_support(monkeypatch):
    if IS_STAND_IN:
        sys.modules["tests.strict_device"].patch_cuda_graphs(monkeypatch)


class Classifier(nn.Module):
    gain = 1.0

    def __init__(self, edit=None, momentum=0.1):
        super().__init__()
        self.input, self.output = nn.Linear(6, 16, bias=False), nn.Linear(16, 3)
        self.norm, self.dropout = nn.BatchNorm1d(16, momentum=momentum), nn.Dropout(0.2)
        self.edit, self.value = edit, 1.0

    def forward(self, x):
        features = self.dropout(self.norm(self.input(x)).tanh()) * self.gain
        return self.output(self.edit(self, features) if self.edit and self.training else features)


def scale_by(get_factor):
    return Classifier(lambda module, features: features * get_factor(module))


def on_epoch(number, function):
    return [create_event_handler(Events.EPOCH_STARTED(once=number), function)]


def increment_attribute(module):
    module.value += 0.01
    return module.value


def increment_global(_):
    global global_value
    global_value += 0.01
    return global_value


def create_stateful_case(create_state, advance):
    state = create_state()
    return {"model": scale_by(lambda _: advance(state))}


def create_edited_case(edit_model, get_factor=lambda module: module.value, event=None):
    model = scale_by(get_factor)
    handler = create_event_handler(event or Events.EPOCH_STARTED(once=3), lambda: edit_model(model))
    return {"model": model, "handlers": [handler]}


def create_shared_value_case(create_state, read, write):
    state = create_state()
    return {"model": scale_by(lambda _: read(state)), "handlers": on_epoch(3, lambda: write(state))}


def create_optimizer_case(create_optimizer, create_scheduler=lambda _: None):
    model = Classifier()
    optimizer = create_optimizer(model.parameters())
    return {"model": model, "optimizer": optimizer, "scheduler": create_scheduler(optimizer)}


def create_hook_case(register):
    model, values = Classifier(), []
    optimizer = Adam(model.parameters(), 0.01, fused=True)
    handlers = register(model, optimizer, values)
    return {"model": model, "optimizer": optimizer, "values": values} | (
        {"handlers": handlers} if isinstance(handlers, list) else {}
    )


def create_engine_reader_case():
    engines = []
    model = scale_by(lambda _: 1 + engines[0].state.iteration / 100)
    return {"model": model, "handlers": [lambda trainer, _: engines.append(trainer)]}


def create_unfreezing_case():
    model = Classifier()
    optimizer = Adam(model.output.parameters(), 0.01, fused=True)
    handlers = on_epoch(3, lambda: optimizer.add_param_group({"params": model.input.parameters()}))
    return {"model": model, "optimizer": optimizer, "handlers": handlers}


class PreviousGradientSGD(SGD):
    """Keeps a gradient without a copy, which is valid because `zero_grad` replaces it."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad + self.state[parameter].get("previous", 0), alpha=0.02)
            self.state[parameter]["previous"] = parameter.grad


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, features):
        return features.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient * increment_global(None)


def replace_storage(model):
    model.output.weight.data = model.output.weight.data.clamp(-0.1, 0.1)


def read_in_eval_mode(module, features):
    module.norm.eval()
    factor = features.abs().max().item()
    module.norm.train()
    return features / factor


def catch_read_error(_, features):
    try:
        return features / features.abs().max().item()
    except RuntimeError:
        return features


def create_patched_step_case():
    case = create_optimizer_case(Adam, partial(lr_scheduler.ExponentialLR, gamma=0.9))
    step, case["values"] = case["optimizer"].step, []
    case["optimizer"].step = wraps(step)(lambda: case_values.append(torch.ones(())) or step())
    case_values = case["values"]
    return case


class ScaledBatch(dict):
    pass


def create_batch_attribute_case():
    batches = [
        ScaledBatch(x=x, y=y) for x, y in zip(*(t.split(10) for t in create_samples(200)), strict=True)
    ]
    for index, batch in enumerate(batches):
        batch.scale = 1 + index % 2
    return {
        "model": Classifier(),
        "train": DataLoader(batches, None, collate_fn=copy.copy),
        "val": DataLoader(batches[:2], None, collate_fn=copy.copy),
        "prepare_batch": lambda batch: (batch["x"] * batch.scale, batch["y"]),
    }


def create_input_gradient_case():
    values = []

    def attach(trainer, _):
        trainer.on(Events.ITERATION_COMPLETED)(lambda: values.append(trainer.state.batch[0].grad.sum()))

    return REPLAYED_CASES["gradient of the input"]() | {"values": values, "handlers": [attach]}


def scale_input_data(model, x):
    x.data.mul_(2)
    return model(x)


def create_previous_gradient_case():
    model = Classifier()

    def prepare_batch(batch):
        gradient = model.output.bias.grad
        return batch[0] + (0 if gradient is None else gradient.sum() + gradient[0]), batch[1]

    return {"model": model, "prepare_batch": prepare_batch}


def create_gradient_scheduler_case():
    model, values = Classifier(), []
    optimizer = SGD(model.parameters(), 0.05)

    def get_factor(step):
        values.extend([model.output.bias.grad] if step else [])
        return 1

    scheduler = lr_scheduler.LambdaLR(optimizer, get_factor)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "scheduler_every": "step",
        "values": values,
    }


def create_accumulator_hook_case():
    model, values = Classifier(), []

    def attach(trainer, _):
        trainer.state.node = torch.autograd.graph.get_gradient_edge(model.output.bias).node
        trainer.state.node.register_hook(lambda *_: values.append(torch.ones(())))

    return {"model": model, "handlers": [attach], "values": values}


def create_version_reader_case():
    model, values = Classifier(lambda module, features: features * module.count.add_(0.01)), []
    model.register_buffer("count", torch.ones(()))
    versions = []

    def record_change():
        values.append(torch.tensor(model.count._version not in versions))
        versions.append(model.count._version)

    return {
        "model": model,
        "values": values,
        "handlers": [create_event_handler(Events.ITERATION_COMPLETED, record_change)],
    }


def create_state_reset_case():
    case = create_optimizer_case(partial(SGD, lr=0.05, momentum=0.9))
    event = Events.ITERATION_COMPLETED(before=15)
    return case | {"handlers": [create_event_handler(event, lambda: case["optimizer"].state.clear())]}


def create_zero_grad_patch_case():
    case = create_optimizer_case(Adam)
    return case | {"handlers": on_epoch(3, lambda: setattr(case["optimizer"], "zero_grad", list))}


def read_imported_value(_):
    from . import test_cuda_graph

    return 1 + test_cuda_graph.global_value


def create_tensor_attribute_case():
    def collate(samples):
        x, y = (tensor.to(DEVICE) for tensor in default_collate(samples))
        x.scale = 2
        return x, y

    return {
        "model": Classifier(),
        "train": DataLoader(TensorDataset(*create_samples(200)), 10, collate_fn=collate),
        "forward": lambda model, x: model(x * getattr(x, "scale", 1)),
    }


FUSED_ADAM = partial(Adam, lr=0.01, fused=True)
#: Each is replayed up to the last step.
REPLAYED_CASES = {
    "stateless": lambda: {"model": Classifier()},
    "clipping and averaging": lambda: {"model": Classifier(), "options": {"clip_norm": 0.1, "average": True}},
    "accumulation": lambda: {"model": Classifier(), "options": {"accumulate": 2}},
    "default Adam": lambda: create_optimizer_case(Adam),
    "explicit foreach": lambda: create_optimizer_case(partial(Adam, foreach=True)),
    "Adagrad": lambda: create_optimizer_case(partial(torch.optim.Adagrad, lr_decay=0.1)),
    "epoch schedule": lambda: create_optimizer_case(
        FUSED_ADAM, partial(lr_scheduler.ExponentialLR, gamma=0.5)
    ),
    "Nesterov": lambda: create_optimizer_case(partial(SGD, lr=0.05, momentum=0.9, nesterov=True)),
    "one cycle": lambda: create_optimizer_case(
        AdamW, partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=150)
    ),
    "optimizer keeps gradients": lambda: create_optimizer_case(PreviousGradientSGD),
    "new parameter group": create_unfreezing_case,
    "annealed attribute": lambda: create_edited_case(increment_attribute, event=Events.EPOCH_STARTED),
    "dropout changed within an epoch": lambda: create_edited_case(
        lambda model: setattr(model.dropout, "p", 0.6), event=Events.ITERATION_STARTED(once=37)
    ),
    "change between warm-up and capture": lambda: create_edited_case(
        increment_attribute, event=Events.ITERATION_STARTED(once=4)
    ),
    "frozen BatchNorm": lambda: create_edited_case(lambda model: model.norm.eval()),
    "frozen layer": lambda: create_edited_case(lambda model: model.input.requires_grad_(False)),
    "replaced storage": lambda: create_edited_case(replace_storage),
    "new tensor hook": lambda: create_edited_case(lambda m: m.input.weight.register_hook(lambda g: -g)),
    "class attribute": lambda: create_edited_case(lambda _: setattr(Classifier, "gain", 2.0)),
    "global": lambda: create_edited_case(increment_global, lambda _: 1 + global_value * 50),
    "module attribute": lambda: create_edited_case(increment_global, lambda _: 1 + THIS_MODULE.global_value),
    "namespace": lambda: create_shared_value_case(
        lambda: types.SimpleNamespace(a=1), lambda s: s.a, lambda s: setattr(s, "a", 2)
    ),
    "array item": lambda: create_shared_value_case(lambda: np.ones(2), lambda s: s[0], lambda s: s.fill(2)),
    "CPU scalar": lambda: create_shared_value_case(lambda: torch.ones(()), float, lambda s: s.data.add_(1)),
    "item moved between lists": lambda: create_shared_value_case(
        lambda: ([1], [2, 3]), lambda s: sum(s[0]), lambda s: s[0].append(s[1].pop(0))
    ),
    "new attribute of a module": lambda: create_shared_value_case(
        lambda: types.ModuleType("config"), lambda s: getattr(s, "A".lower(), 1), lambda s: setattr(s, "a", 2)
    ),
    "computed name": lambda: create_shared_value_case(
        lambda: type("Config", (), {"stage1": [1]}),
        lambda s: getattr(s, f"stage{len([0])}")[0],
        lambda s: s.stage1.insert(0, 2),
    ),
    "object in an array": lambda: create_shared_value_case(
        lambda: np.array([{"a": 1}]), lambda s: s[0]["a"], lambda s: s[0].update(a=2)
    ),
    "attribute of a batch": create_batch_attribute_case,
    "scheduler keeps gradients": create_gradient_scheduler_case,
    "handler reads a version": create_version_reader_case,
    "optimizer state reset at first": create_state_reset_case,
    "relative import": lambda: create_edited_case(increment_global, read_imported_value),
    "replaced forward": lambda: {
        "model": Classifier(),
        "edit_task": lambda task: setattr(task, "forward", lambda model, x: model(2 * x)),
    },
    "name in a format string": lambda: create_shared_value_case(
        lambda: type("Config", (), {"stages": [1]}),
        lambda s: int("{.stages[0]}".format(s)),  # noqa: UP032
        lambda s: s.stages.insert(0, 2),
    ),
    "renamed key": lambda: create_shared_value_case(
        lambda: defaultdict(int, a=2), lambda s: s.get("b", 1), lambda s: s.update(b=s.pop("a"))
    ),
    "context variable": lambda: create_shared_value_case(
        lambda: ContextVar("factor"), lambda s: s.get(1), lambda s: s.set(2)
    ),
    "gradient of the input": lambda: {
        "model": Classifier(),
        "forward": lambda model, x: model(x.requires_grad_()),
    },
    "patched optimizer step": create_patched_step_case,
    "optimizer hook": lambda: create_hook_case(
        lambda model, optimizer, values: optimizer.register_step_post_hook(
            lambda *_: values.append(model.output.weight.data.clamp_(-0.1, 0.1).sum())
        )
    ),
    "handler keeps gradients": lambda: create_hook_case(
        lambda model, _, values: [
            create_event_handler(Events.ITERATION_COMPLETED, lambda: values.append(model.output.bias.grad))
        ]
    ),
}
#: Each ends in eager mode, for this reason.
EAGER_CASES = {
    "mixup": (lambda: {"model": scale_by(lambda _: np.random.beta(2, 2))}, "random numbers"),
    "layer drop": (lambda: {"model": scale_by(lambda _: random.random() > 0.1)}, "random numbers"),
    "CPU draw": (lambda: {"model": scale_by(lambda _: bool(torch.rand(()) > 0.1))}, "random numbers"),
    "own generator": (
        lambda: create_stateful_case(lambda: np.random.default_rng(0), lambda s: s.random()),
        "random numbers",
    ),
    "attribute counter": (lambda: {"model": scale_by(increment_attribute)}, "changes model.value"),
    "global counter": (lambda: {"model": scale_by(increment_global)}, "changes global_value"),
    "counter in backward": (
        lambda: {"model": Classifier(lambda _, features: ScaleGradient.apply(features))},
        "changes global_value",
    ),
    "iterator": (lambda: create_stateful_case(lambda: itertools.count(1, 0.01), next), "cannot be compared"),
    "engine state": (create_engine_reader_case, "engines"),
    "clock": (lambda: {"model": scale_by(lambda _: time.time() > 0)}, "calls time"),
    "attribute set at every step": (
        lambda: create_edited_case(increment_attribute, event=Events.ITERATION_STARTED),
        "model.value changes too often",
    ),
    "pruning": (
        lambda: create_edited_case(lambda model: prune.random_unstructured(model.output, "weight", 0.5)),
        "changes model.output.weight",
    ),
    "collecting hook": (
        lambda: create_hook_case(
            lambda model, _, values: model.input.register_forward_hook(
                lambda module, inputs, output: values.append(output.detach().sum())
            )
        ),
        "values",
    ),
    "in-place input": (
        lambda: {"model": Classifier(), "forward": lambda model, x: model(x.mul_(2))},
        "modifies its batch",
    ),
    "input written through data": (
        lambda: {"model": Classifier(), "forward": scale_input_data},
        "modifies its batch",
    ),
    "handler reads the input's gradient": (create_input_gradient_case, "modifies its batch"),
    "previous gradient": (create_previous_gradient_case, "previous step"),
    "hook that only torch refers to": (create_accumulator_hook_case, "changes"),
    "patched zero_grad": (create_zero_grad_patch_case, "its own zero_grad"),
    "seeded draw": (
        lambda: {"model": scale_by(lambda _: np.random.seed(0) or np.random.rand())},
        "may seed",
    ),
    "attribute of a tensor": (create_tensor_attribute_case, "the attribute scale"),
    "boolean mask": (
        lambda: {"model": Classifier(), "loss": lambda o, y: F.cross_entropy(o[y > 0], y[y > 0])},
        "reads from the device",
    ),
    "branch on a value": (
        lambda: {"model": Classifier(lambda _, features: -features if features.sum() > 0 else features)},
        "reads from the device",
    ),
    "read in a temporary mode": (lambda: {"model": Classifier(read_in_eval_mode)}, "reads from the device"),
    "read in a try block": (lambda: {"model": Classifier(catch_read_error)}, "reads from the device"),
    "cumulative BatchNorm": (lambda: {"model": Classifier(momentum=None)}, "reads from the device"),
    "constant from the host": (
        lambda: {"model": Classifier(lambda _, features: features * torch.full([16], 2).to(features.device))},
        "reads from the device",
    ),
}


def train_case(create_case, cuda_graph, extra_handlers=(), **options):
    """Return the result, and all that must be equal between two runs."""
    global global_value
    global_value, Classifier.gain = 0, 1.0
    torch.manual_seed(0)
    fields = create_case()
    values, handlers = fields.pop("values", []), [*fields.pop("handlers", ()), *extra_handlers]
    options = {"run_dir": False, "max_epochs": 4} | fields.pop("options", {}) | options
    if edit_task := fields.pop("edit_task", None):
        handlers += on_epoch(3, lambda: edit_task(task))
    defaults = {"loss": F.cross_entropy, "optimizer": FUSED_ADAM(fields["model"].parameters())}
    data = {"train": create_samples(200), "val": create_samples(40, 1), "batch_size": 12}
    task = Task(metrics={"accuracy": Accuracy()}, **data | defaults | fields)
    result = quick_fit(task, device=DEVICE, cuda_graph=cuda_graph, handlers=handlers, **options)
    history = [[row[name] for name in ("train_loss", "train_accuracy", "val_loss")] for row in result.history]
    tensors = [tensor.cpu() for tensor in (*result.model.state_dict().values(), *values)]
    return result, (torch.tensor(history), tensors, torch.tensor(global_value))


def assert_graph_equals_eager(create_case, **options):
    (result, actual), (_, expected) = (train_case(create_case, mode, **options) for mode in ("auto", False))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return result.cuda_graph


@pytest.mark.parametrize("name", REPLAYED_CASES)
def test_replay_equals_eager_training(name):
    usage = assert_graph_equals_eager(REPLAYED_CASES[name], max_epochs=3 + (name != "annealed attribute"))
    assert usage.endswith("steps") and int(usage.split()[1]) >= 0.6 * int(usage.split()[3])


@pytest.mark.parametrize("name", EAGER_CASES)
def test_fallback_equals_eager_training(name):
    create_case, reason = EAGER_CASES[name]
    assert reason in assert_graph_equals_eager(create_case)


@pytest.mark.parametrize("name", ["mixup", "pruning", "boolean mask"])
def test_required_graph_raises_instead_of_falling_back(name):
    create_case, reason = EAGER_CASES[name]
    with pytest.raises(UsageError, match=f"cuda_graph=True is not possible.*{reason}"):
        train_case(create_case, True)


def create_capture_aware_case(edit_while_capturing):
    """The step reads from the device in eager mode."""

    def edit(module, features):
        if torch.cuda.is_current_stream_capturing():
            return edit_while_capturing(module, features)
        assert features.sum().isfinite()
        return features

    return {"model": Classifier(edit)}


@pytest.mark.parametrize(
    ("edit", "usage"),
    [
        (lambda _, features: features, "replayed 61 of 68 steps (a library selects other kernels"),
        (lambda _, features: features * features.sum().item(), "cannot be captured"),
        (catch_read_error, "catches an error"),
    ],
)
def test_read_that_a_capture_may_skip(edit, usage):
    assert usage in assert_graph_equals_eager(partial(create_capture_aware_case, edit))


def test_failed_capture_that_leaves_a_change_raises():
    with pytest.raises(UsageError, match=r"left model\.norm.* changed"):
        train_case(partial(create_capture_aware_case, read_in_eval_mode), "auto")


def test_rollback_equals_eager_training():
    options = {"plateau": Plateau(rewind=True), "patience": 1, "average": True, "max_epochs": 6}
    handlers = [override_validation_loss([2, 1, 3, 0.5, 3, 0.1])]
    usage = assert_graph_equals_eager(REPLAYED_CASES["stateless"], extra_handlers=handlers, **options)
    assert usage.endswith("steps")


def test_resumed_graph_equals_eager_training(received_signals):
    def create_case():
        model = Classifier()
        model.dropout.p *= not IS_STAND_IN  # A checkpoint does not have the stand-in's generator.
        return {"model": model}

    interrupt = create_event_handler(
        Events.ITERATION_COMPLETED(once=25), lambda: signal.raise_signal(signal.SIGINT)
    )
    train_case(create_case, True, [interrupt], run_dir="resumed")
    train_case(create_case, True, run_dir="resumed", resume=True)
    train_case(create_case, False, run_dir="eager")
    actual, expected = (load(f"{name}/last.pt")["shared"]["task"]["model"] for name in ("resumed", "eager"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_summary_reports_the_graph(capsys):
    train_case(REPLAYED_CASES["stateless"], "auto", verbose=True, max_epochs=1)
    assert "CUDA graph: replayed 13 of 17 steps." in capsys.readouterr().out
