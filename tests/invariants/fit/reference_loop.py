"""A scenario's task, snapshots of its state, and the plain loop that is the oracle for `fit`."""

import copy
import inspect
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from ignite_es import Task
from tests.invariants.fit import fit_zoo

MAX_EPOCHS, STEPS_PER_EPOCH, BATCH_SIZE = 3, 3, 4
# The last batch is short, and the evaluation sequences are longer than the training sequences.
TRAIN_SET = fit_zoo.create_samples(10, max_length=5, seed=0)
VAL_SET = fit_zoo.create_samples(11, max_length=7, seed=1)
TEST_SET = fit_zoo.create_samples(9, max_length=8, seed=2)


class Scenario(NamedTuple):
    model: str = "stateless"
    loss: str = "stock"
    data: str = "tensors"
    has_one_pass_test: bool = False
    eval_batch_size: int = 4
    optimizer: str = "sgd"
    scheduler_every: str | None = None
    clip_norm: float | None = None
    average: bool = False
    seed: int = 0


def create_task(scenario, weight_seed=0):
    torch.manual_seed(weight_seed)
    model = fit_zoo.MODEL_FACTORIES[scenario.model]()
    optimizer = fit_zoo.OPTIMIZER_FACTORIES[scenario.optimizer](model.parameters())
    test_data = "one-pass stream" if scenario.has_one_pass_test else scenario.data
    return Task(
        model=model,
        train=fit_zoo.create_data(scenario.data, TRAIN_SET, BATCH_SIZE, is_training=True),
        val=fit_zoo.create_data(scenario.data, VAL_SET, scenario.eval_batch_size),
        test=fit_zoo.create_data(test_data, TEST_SET, scenario.eval_batch_size),
        loss=fit_zoo.create_loss(scenario.loss, model),
        optimizer=optimizer,
        scheduler=scenario.scheduler_every and torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8),
        scheduler_every=scenario.scheduler_every,
        batch_size=BATCH_SIZE,
        eval_batch_size=scenario.eval_batch_size,
    )


def flatten_state(value, path=""):
    """Return {path: immutable value} for the tensors and public attributes reachable from `value`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        array = value.detach().numpy() if isinstance(value, torch.Tensor) else value
        return {path: (type(value), array.dtype, array.shape, array.tobytes())}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    elif inspect.isfunction(value):
        value = inspect.getclosurevars(value).nonlocals
    elif isinstance(value, nn.Module):
        members = [*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)]
        members += [*value.named_children(), *vars(value).items()]
        value = {name: member for name, member in members if not name.startswith("_")}
    elif isinstance(value, torch.optim.Optimizer):
        value = value.state_dict() | {
            name: vars(value).get(name) for name in ("base_optimizer", "step_count")
        }
    if not isinstance(value, dict):
        return {path: value}
    return {key: leaf for name in value for key, leaf in flatten_state(value[name], f"{path}/{name}").items()}


def capture_state(task):
    state = {"model": task.model, "loss": task.loss, "optimizer": task.optimizer}
    if isinstance(sampler := getattr(task.train, "sampler", None), fit_zoo.EpochCounterSampler):
        state["sampler"] = vars(sampler)
    return flatten_state(state | {"rng": torch.get_rng_state()})


def copy_model_and_loss(task):
    # deepcopy rejects a tensor with a grad_fn, such as `kl`.
    memo = {id(value): value.detach() for value in vars(task.model).values() if torch.is_tensor(value)}
    return copy.deepcopy((task.model, task.loss), memo)


def compute_batch_loss(model, loss, inputs, labels):
    return model(inputs, labels=labels)["loss"] if loss is None else loss(model(inputs), labels)


@torch.no_grad()
def compute_dataset_loss(scenario, model, loss, tensors):
    """Return the loss of `tensors` as one batch. A closure is recreated, since `deepcopy` shares it."""
    loss = loss.eval() if isinstance(loss, nn.Module) else fit_zoo.create_loss(scenario.loss, model)
    return compute_batch_loss(model.eval(), loss, *tensors).item()


def iterate_batches(task, data, is_training):
    for module in (task.model, task.loss):
        if isinstance(module, nn.Module):
            module.train(is_training)
    if isinstance(data, DataLoader):
        yield from data
        return
    indices = (torch.randperm if is_training else torch.arange)(len(data[0]))
    for batch_indices in indices.split(task.batch_size if is_training else task.eval_batch_size):
        yield [tensor[batch_indices] for tensor in data]


def run_evaluation(task, data):
    with torch.no_grad(), torch.random.fork_rng([]):
        for batch in iterate_batches(task, data, is_training=False):
            compute_batch_loss(task.model, task.loss, *batch)


def run_reference_loop(scenario, task):
    """Return the state after each step, by step number, and a copy of (model, loss) for each validation."""
    states, validated_copies = {}, []
    torch.manual_seed(scenario.seed)
    for _ in range(MAX_EPOCHS):
        for batch in iterate_batches(task, task.train, is_training=True):
            task.optimizer.zero_grad()
            compute_batch_loss(task.model, task.loss, *batch).backward()
            if scenario.clip_norm:
                nn.utils.clip_grad_norm_(task.model.parameters(), scenario.clip_norm)
            task.optimizer.step()
            if scenario.scheduler_every == "step":
                task.scheduler.step()
            states[len(states) + 1] = capture_state(task)
        run_evaluation(task, task.val)
        validated_copies.append(copy_model_and_loss(task))
        if scenario.scheduler_every == "epoch":
            task.scheduler.step()
    run_evaluation(task, task.test)
    return states, validated_copies
