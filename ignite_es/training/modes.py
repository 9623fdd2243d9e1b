"""The train and eval modes of a model's modules during `fit`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ignite_es.training.records import get_model_record
from ignite_es.weights.module_state import set_training


def find_frozen_eval_modules(model: nn.Module) -> list[nn.Module]:
    """Return the frozen modules that the user has put in eval mode."""
    left_in_eval_mode = get_model_record(model).training_modules
    return [m for m in model.modules() if not (m.training or m in left_in_eval_mode) and _is_frozen(m)]


def start_training_mode(model: nn.Module, eval_modules: list[nn.Module]) -> None:
    set_training(model, True)
    for module in eval_modules:
        if module.training:
            module.eval()


@contextmanager
def use_training_modes(model: nn.Module) -> Iterator[None]:
    """Train all modules, except frozen ones that the user has put in eval mode. End in eval mode."""
    record, eval_modules = get_model_record(model), find_frozen_eval_modules(model)
    start_training_mode(model, eval_modules)
    try:
        yield
    finally:
        if not model.training:  # A handler has left it so.
            start_training_mode(model, eval_modules)
        record.training_modules.clear()
        record.training_modules.update(m for m in model.modules() if m.training and _is_frozen(m))
        set_training(model, False)


def _is_frozen(module: nn.Module) -> bool:
    parameters = module.parameters()
    first = next(parameters, None)
    return first is not None and not (first.requires_grad or any(p.requires_grad for p in parameters))
