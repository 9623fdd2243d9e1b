"""The CUDA calls that warm up and capture a graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import cuda

from ignite_es.training.graphs.host_state import CaptureError

DEVICE_TYPE = "cuda"
#: A graph keeps its activations allocated, beside those of validation and of eager steps.
MAX_MEMORY_FRACTION = 1 / 3
_SYNC_WARNING = "called a synchronizing CUDA operation"


@contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot capture, and libraries allocate their workspace once for each stream."""
    stream, previous_stream = _get_capture_stream(device), cuda.current_stream(device)
    stream.wait_stream(previous_stream)
    try:
        with cuda.device(device), cuda.stream(stream):
            yield
    finally:
        previous_stream.wait_stream(stream)


@contextmanager
def record_synchronizations() -> Iterator[list[str]]:
    """Yield a list that, on exit, has the file name of each call that has waited for the device."""
    filenames: list[str] = []
    with _use_sync_debug_mode("warn"), warnings.catch_warnings(record=True) as records:
        warnings.filterwarnings("always", _SYNC_WARNING)
        yield filenames
    for record in records:
        if str(record.message).startswith(_SYNC_WARNING):
            filenames.append(record.filename)
        else:
            warnings.showwarning(record.message, record.category, record.filename, record.lineno)


def release_cached_memory() -> None:
    """Each stream and each graph has its own cache, and cannot use the others."""
    cuda.empty_cache()


def require_free_memory(device: torch.device) -> None:
    """Call after a step, while the allocator still has the memory of its activations."""
    reserved, (free, _) = cuda.memory_reserved(device), cuda.mem_get_info(device)
    activations = reserved - cuda.memory_allocated(device)
    if activations > MAX_MEMORY_FRACTION * (free + activations):
        raise CaptureError(f"a graph would reserve {activations / 2**30:.1f} GiB, and too little is free")


def capture_graph[T](
    function: Callable[[], T], device: torch.device, pool: Any = None
) -> tuple[cuda.CUDAGraph, T]:
    """Record the kernels of `function` without running them.

    `torch.cuda.graph` empties the allocator's cache, which is too slow to do for each learning rate.

    Args:
        pool: That of a live graph whose outputs are not read after this one has been replayed.
    """
    graph, generator = cuda.CUDAGraph(), cuda.default_generators[device.index]
    spare_generator_state = generator.clone_state()
    with use_capture_stream(device):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            # In this mode, torch raises before a synchronization invalidates the capture.
            with _use_sync_debug_mode("error"):
                result = function()
            graph.capture_end()
        except BaseException as error:
            has_ended = False
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # The graph may be empty.
                graph.capture_end()
                has_ended = True
            if not has_ended:  # An invalidated capture leaves the generator marked as capturing.
                generator.graphsafe_set_state(spare_generator_state)
            if not isinstance(error, Exception):
                raise
            cause = str(error).partition("\n")[0]
        else:
            return graph, result
    raise CaptureError(f"the step cannot be captured ({cause})")


@cache
def _get_capture_stream(device: torch.device) -> cuda.Stream:
    return cuda.Stream(device)


@contextmanager
def _use_sync_debug_mode(mode: str) -> Iterator[None]:
    previous_mode = cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # Torch warns once that the mode is a prototype.
        cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        cuda.set_sync_debug_mode(previous_mode)
