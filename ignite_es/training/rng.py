"""Seeding, saving and restoring the random number generators (RNGs) used in training."""

import json
import random
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ignite_es.weights.digests import compute_digest

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_seeds_by_thread: dict[int, int | None] = {}


class GeneratorAdapter(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]

    def load_state(self, state: Any) -> None:
        """Also accepts a serialized state."""
        self.set_state(json.loads(state) if isinstance(state, str) else state)


@contextmanager
def register_thread_seed(seed: int | None) -> Iterator[None]:
    """Warn if concurrent `fit` calls make a seed ineffective."""
    _seeds_by_thread[thread_id := threading.get_ident()] = seed
    try:
        if len(seeds := list(_seeds_by_thread.values())) > 1 and set(seeds) != {None}:
            warnings.warn(
                "fit calls in concurrent threads share the global RNG state, so a seed does not repeat "
                "their results. Run them in separate processes, or sequentially.",
                stacklevel=4,
            )
        yield
    finally:
        _seeds_by_thread.pop(thread_id, None)


def count_running_fits() -> int:
    return len(_seeds_by_thread)


def seed_everything(seed: int) -> None:
    random.seed(int(seed))
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


class RNGState:
    """The state of the global RNGs of Python, NumPy and PyTorch, and of any additional `generators`."""

    def __init__(self, device: torch.device, generators: Iterable[Any] = ()) -> None:
        self._adapters = [
            create_generator_adapter(generator)
            for generator in (random, np.random, torch.default_generator, *generators)
        ]
        self._cuda_generator: Any = None
        # The device RNG comes last, so that a run can be resumed on another device type.
        if device.type == "cuda":
            torch.cuda.init()
            self._cuda_generator = torch.cuda.default_generators[device.index]
            self._adapters.append(create_generator_adapter(self._cuda_generator))
        elif device.type == "mps":
            self._adapters.append(
                GeneratorAdapter(torch.mps.get_rng_state, torch.mps.set_rng_state, torch.mps.manual_seed)
            )

    def get_states(self) -> list[Any]:
        return [adapter.get_state() for adapter in self._adapters]

    def set_states(self, states: list[Any]) -> None:
        for adapter, state in zip(self._adapters, states, strict=False):
            adapter.load_state(state)

    def seed(self, seed: int) -> None:
        for adapter in self._adapters:
            adapter.seed(seed)

    @contextmanager
    def fork_with_fixed_seed(self) -> Iterator[None]:
        """Seed every RNG with a constant inside this context, and restore the previous states on exit."""
        generator = self._cuda_generator
        adapters = self._adapters[:-1] if generator else self._adapters
        with ExitStack() as stack:
            for adapter in adapters:
                stack.callback(adapter.set_state, adapter.get_state())
            for adapter in adapters:
                adapter.seed(0)
            if generator:
                # Seeding it or setting its state would reinitialize cuDNN's RNN dropout state.
                stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
                generator.graphsafe_set_state(torch.Generator(generator.device).manual_seed(0))
            yield

    @contextmanager
    def track_draws(self) -> Iterator[list[bool]]:
        """Yield a list that, on exit, has one entry for each RNG whose state changed."""
        previous_states, draws = self.get_states(), list[bool]()
        yield draws
        draws += [
            True
            for old, new in zip(previous_states, self.get_states(), strict=True)
            if compute_digest(old) != compute_digest(new)
        ]


def serialize_rng_states(states: list[Any]) -> list[Any]:
    """Convert the states to tensors and JSON strings, which load with `weights_only=True`."""
    return [
        state if isinstance(state, torch.Tensor | str) else json.dumps(state, default=np.ndarray.tolist)
        for state in states
    ]


def create_generator_adapter(generator: Any) -> GeneratorAdapter:
    if isinstance(generator, np.random.Generator):
        bit_generator = generator.bit_generator
        set_state = partial(setattr, bit_generator, "state")
        return GeneratorAdapter(
            lambda: bit_generator.state, set_state, lambda seed: set_state(type(bit_generator)(seed).state)
        )
    if hasattr(generator, "getstate"):
        return GeneratorAdapter(
            generator.getstate,
            lambda state: generator.setstate((state[0], tuple(state[1]), state[2])),
            generator.seed,
        )
    return GeneratorAdapter(
        generator.get_state, generator.set_state, getattr(generator, "manual_seed", generator.seed)
    )


def create_generator(state: Any) -> Any:
    """Return a new generator with a serialized state, or `None` if it is not of a default type."""
    for generator in (torch.Generator(), np.random.default_rng(), np.random.RandomState(), random.Random()):
        with suppress(TypeError, ValueError, LookupError, RuntimeError):
            create_generator_adapter(generator).load_state(state)
            return generator
    return None
