"""Observes which weights a validation evaluates, since users' code may swap in an EMA of its own."""

import math
import sys
import warnings
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ignite_es.errors import UsageError
from ignite_es.weights.module_state import replacing_weights
from ignite_es.weights.state_dict import Snapshot, get_model_state, reshard
from ignite_es.weights.tensors import is_plain, is_sharded, sample_tensor

#: The number of parameters that are sampled after each batch. Other samples include all of them.
QUICK_SAMPLE_COUNT = 8

_JIT_IGNORED_ATTRIBUTES = ["_compiled_call_impl"]  # So that `torch.jit.script` accepts a wrapped module.

type Values = dict[str, bytes]


class ModelSample:
    """Some values of each trainable parameter, to detect that the model's weights were replaced."""

    def __init__(self, model: nn.Module) -> None:
        reshard(model)
        initialized = {name: value for name, value in model.named_parameters() if not is_lazy(value)}
        self.parameters = {
            name: value for name, value in initialized.items() if value.requires_grad
        } or initialized
        self.is_sharded = any(map(is_sharded, self.parameters.values()))
        self._model, names = model, list(self.parameters)
        # An odd stride selects both weights and biases.
        self._quick_names = names[:: -(-len(names) // QUICK_SAMPLE_COUNT) | 1]
        self.initial_values = self.read_values()

    def read_values(self, is_quick: bool = False) -> Values:
        return {name: self._read(name) for name in (self._quick_names if is_quick else self.parameters)}

    def has_changed(self) -> bool:
        return not self.is_initial(self.read_values())

    def is_initial(self, values: Values) -> bool:
        return values.items() <= self.initial_values.items()

    def _read(self, name: str) -> bytes:
        """Look the tensor up by name, since a swap may replace it or its module. FSDP2 also does that."""
        owner: Any = self._model
        *path, attribute = name.split(".")
        try:
            for segment in path:
                owner = owner._modules[segment]
            tensor = None if self.is_sharded else owner._parameters[attribute]
        except (KeyError, AttributeError):  # Pruning has renamed it, or its module was removed.
            tensor = None
        return sample_tensor(self.parameters[name] if tensor is None else tensor)


def is_reinitialized(first: ModelSample, last: ModelSample, has_trained_since: bool) -> bool:
    """Return whether any weight matrix is back at its value in `first`, or unrelated to that in `last`.

    Pruning, a swap with an EMA and further training move it by less than a new initialization does.
    """
    current = last.read_values()
    for name in [name for name in current if last.parameters[name].ndim > 1] or current:
        old, new = array("d", last.initial_values[name]), array("d", current[name])
        if old == new or len(old) != len(new):
            continue
        unpruned = [new_value or old_value for old_value, new_value in zip(old, new, strict=True)]
        distance, norm = math.dist(old, unpruned), math.hypot(*old)
        # Training can also move a matrix by its own norm, but only by growing it.
        is_far = distance > 0.9 * norm and math.hypot(*new) < 1.5 * norm
        is_unrelated = is_far if has_trained_since else distance > 0.5 * norm
        if is_unrelated or current[name] == first.initial_values.get(name):
            return True
    return False


class WeightObserver:
    """Copies the weights that a validation evaluates if they are not those that it started with.

    Intercepting the first module call sees a swap inside the validation. That misses compiled callers and
    models that call no module, so hosts also call `observe_batch_end`, which additionally
    sees a swap that began before the validation and is undone inside it.

    Args:
        copy_weights: Returns a snapshot of a model.
    """

    def __init__(self, copy_weights: Callable[[nn.Module], Snapshot]) -> None:
        self._copy_weights = copy_weights
        self._wrappers: list[_CallWrapper] = []
        self._sample: ModelSample | None = None
        self._snapshot: Snapshot | None = None
        #: A copy after the first batch, made in case the weights are replaced after the last one.
        self.backup: Snapshot | None = None
        #: The arguments of the validation's first module call, if there was one.
        self.first_arguments: Any = None
        self.reset()

    def reset(self) -> None:
        #: Whether weights were replaced after a validation's last batch. `None` before the first validation.
        self.replaces_after_batches: bool | None = None
        #: Whether the last two validations started with the same weights.
        self.is_model_constant = False
        self._previous_values: Values | None = None

    def start(self, model: nn.Module) -> None:
        self._model, self._sample = model, ModelSample(model)
        self.is_model_constant = self._previous_values == self._sample.initial_values
        self._previous_values = self._sample.initial_values
        self._versions = [parameter._version for parameter in self._sample.parameters.values()]
        self._forward_count, self._saw_initial, self._saw_other = 0, False, False
        self._batch_end_values: Values | None = None
        self._swapped_values: Values = {}
        self._buffer_pairs: list[tuple[Tensor, Tensor]] = []
        self._wrappers = [_CallWrapper(module, self._observe_call) for module in model.modules()]

    def _observe_call(self, wrapper: "_CallWrapper", arguments: Any) -> None:
        assert self._sample is not None
        self._forward_count += 1
        if self._forward_count == 1:
            self.first_arguments = arguments
            self._remove_wrappers(keep=wrapper)
            self._record_values(self._sample.read_values())
        # Powers of two bound the cost, and still see a second pass over the data.
        elif self._snapshot or self._forward_count.bit_count() == 1:
            self._record_values(self._sample.read_values(is_quick=not self._snapshot))

    def observe_batch_end(self) -> None:
        if self._sample is None:
            return
        is_first_batch = self._batch_end_values is None
        self._batch_end_values = self._sample.read_values(True)
        if is_first_batch and not self._forward_count and self._sample.has_changed():
            self._record_values(self._sample.read_values())
        # A copy reshards the model, after which this rank's collectives could differ from the others'.
        may_be_replaced = self.replaces_after_batches is not False and not self._sample.is_sharded
        if is_first_batch and may_be_replaced and not self._snapshot:
            self.backup = self._copy_weights(self._model)

    def get_evaluated_weights(self, model: nn.Module) -> nn.Module | Snapshot | None:
        """Return the model if it still holds them, a snapshot if not, or `None` if they are lost."""
        if self._sample is None:
            return model
        self._remove_wrappers()
        if self._snapshot and not self._saw_initial:
            return self._snapshot
        # A layer that modifies its weights in `forward`, as `max_norm` does, does not revert them.
        if self._saw_other and not self._sample.has_changed():
            warnings.warn(
                "The validation ran the model with two sets of weights, such as raw weights and an EMA. The "
                "stopper saves those that the model holds afterwards. If the monitored score belongs to the "
                "others, evaluate only them.",
                stacklevel=2,
            )
        if not self._forward_count and self._batch_end_values is None and self._was_written_and_reverted():
            raise UsageError(
                "The validation put other weights into the model and took them out again, and no forward "
                "pass was seen between. Swap them around the stopper's call, or use average=True."
            )
        is_replaced = self._was_modified_after_batches()
        self.replaces_after_batches = is_replaced or bool(self.replaces_after_batches)
        return self.backup if is_replaced else model

    def was_modified(self) -> bool:
        """Return whether the user's code has changed the weights outside `forward`, and left them so."""
        if self._sample is None or not self._snapshot:
            return self._was_modified_after_batches()
        with replacing_weights(self._model, training=True):  # This undoes an adapter's merge in eval mode.
            return self._sample.read_values() == self._swapped_values

    def stop(self) -> None:
        self._remove_wrappers()
        self._sample = self._snapshot = self.backup = self.first_arguments = None
        self._buffer_pairs = []
        vars(self).pop("_model", None)

    def _was_modified_after_batches(self) -> bool:
        if self._sample is None or self._batch_end_values is None or self._snapshot:
            return False
        values = self._sample.read_values(is_quick=True)
        return values != self._batch_end_values and not self._sample.is_initial(values)

    def _was_written_and_reverted(self) -> bool:
        assert self._sample is not None
        pairs = zip(self._sample.parameters.values(), self._versions, strict=True)
        is_written = bool(self._versions) and all(value._version >= version + 2 for value, version in pairs)
        return is_written and not self._sample.has_changed()

    def _record_values(self, values: Values) -> None:
        assert self._sample is not None
        is_initial = self._sample.is_initial(values)
        if not (is_initial or self._saw_initial or self._saw_other):
            self._snapshot, self._swapped_values = self._copy_weights(self._model), values
            self._buffer_pairs = _pair_buffers(self._snapshot, self._model)
        elif self._snapshot and values == self._swapped_values:
            # The validation may first compute running statistics for the swapped weights.
            for target, buffer in self._buffer_pairs:
                target.copy_(buffer)
            self._snapshot = self._snapshot._replace(training=self._model.training)
        self._saw_initial |= is_initial
        self._saw_other |= not is_initial

    def _remove_wrappers(self, keep: "_CallWrapper | None" = None) -> None:
        wrappers, self._wrappers = self._wrappers, [keep] if keep else []
        for wrapper in wrappers:
            if wrapper is not keep:
                wrapper.remove()


class _CallWrapper:
    """Intercepts a module's calls through the attribute that `module.compile()` uses.

    A forward hook would be copied, pickled and scripted with the model, and disable fused attention.
    """

    def __init__(self, module: nn.Module, on_call: Callable[["_CallWrapper", Any], None]) -> None:
        self._module, self._on_call, self._is_removed = module, on_call, False
        self._inner: Any = vars(module).get("_compiled_call_impl")
        vars(module)["_compiled_call_impl"] = self
        vars(module).setdefault("__jit_ignored_attributes__", _JIT_IGNORED_ATTRIBUTES)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if not torch.compiler.is_compiling():
            # The replicas of `DataParallel` share the original's attributes, and so this wrapper.
            caller = sys._getframe(1).f_locals.get("self")
            module = caller if type(caller) is type(module) else module
            if not self._is_removed:
                self._on_call(self, (args, kwargs))
        return (self._inner or module._call_impl)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def remove(self) -> None:
        """Another stopper's wrapper may enclose this one, and removes both later."""
        self._is_removed, attributes = True, vars(self._module)
        while isinstance(outer := attributes.get("_compiled_call_impl"), _CallWrapper) and outer._is_removed:
            del attributes["_compiled_call_impl"]
            attributes.update({"_compiled_call_impl": outer._inner} if outer._inner else {})
        if attributes.get("__jit_ignored_attributes__") is _JIT_IGNORED_ATTRIBUTES:
            del attributes["__jit_ignored_attributes__"]


def _pair_buffers(snapshot: Snapshot, model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    buffer_ids = {id(buffer) for buffer in model.buffers() if is_plain(buffer)}
    return [
        (snapshot.weights[name], value)
        for name, value in get_model_state(model).items()
        if id(value) in buffer_ids
    ]
