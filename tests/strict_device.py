"""A fake device, "strict", backed by the CPU. Importing this module registers it permanently.

It has no streams or kernels. Like a GPU, it rejects operations that mix devices. `host_syncs` lists each
operation that would synchronize with the host. `patch_cuda_graphs` gives it a generator of its own, and
graphs that record a step's operations, with host scalars and addresses fixed at their capture-time values.
"""

import contextlib
import importlib
import sys
import types
import warnings
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
CPU = torch.device("cpu")
SYNC_OPERATIONS = {
    aten._local_scalar_dense.default,
    aten.nonzero.default,
    aten.equal.default,
    aten.masked_select.default,
}
INDEXING_OPERATIONS = {
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
}
host_syncs, capturing_graphs, generators, sync_debug_modes = [], [], [], ["default"]


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        for generator in generators:
            generator.manual_seed(seed + 1)


backend_registration._setup_privateuseone_for_python_backend("strict", Backend())
DEVICE = torch.device("strict", 0)


class DeviceMemory:
    """Opaque to the graph runner, as real device memory is."""

    def __init__(self, values):
        self.values = values


class StrictTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.memory_ = DeviceMemory(values)
        return tensor

    @property
    def values_(self):
        return self.memory_.values

    def __repr__(self):
        return f"StrictTensor({self.values_})"

    def data_ptr(self):
        return self.values_.data_ptr()

    @property
    def data(self):
        return StrictTensor(self.values_)

    @data.setter
    def data(self, tensor):
        self.memory_.values = tensor.values_

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        clone = StrictTensor(self.values_.clone())
        is_parameter = isinstance(self, torch.nn.Parameter)
        return memo.setdefault(
            id(self), torch.nn.Parameter(clone, self.requires_grad) if is_parameter else clone
        )

    @classmethod
    def __torch_dispatch__(cls, operation, _, args=(), kwargs=None):
        profiler = sys.getprofile()
        sys.setprofile(None)  # A real device runs no Python code.
        try:
            return dispatch(operation, args, kwargs or {})
        finally:
            sys.setprofile(profiler)


def unwrap_to_host(value):
    return (
        value.values_
        if isinstance(value, StrictTensor)
        else CPU
        if isinstance(value, torch.device)
        else value
    )


def record_host_sync(cause):
    if capturing_graphs:
        raise RuntimeError(f"{cause} is not permitted while a graph is captured")
    if sync_debug_modes[-1] == "warn":
        warnings.warn(
            "called a synchronizing CUDA operation", skip_file_prefixes=(__file__.removesuffix(".py"),)
        )
    host_syncs.append(cause)


def validate_operation(operation, args, kwargs, tensors):
    if operation is aten.copy_.default:
        if type(args[0]) is not type(args[1]) and not (any(args[2:]) and isinstance(args[0], StrictTensor)):
            record_host_sync("a blocking copy")
    elif operation in SYNC_OPERATIONS or kwargs.get("device") == CPU:
        record_host_sync(str(operation))
    elif operation in INDEXING_OPERATIONS and isinstance(args[0], StrictTensor):
        if any(index is not None and index.dtype == torch.bool for index in args[1]):
            record_host_sync("a mask")
    else:
        host_tensors = [
            t
            for t in tensors
            if not isinstance(t, StrictTensor) and (t.ndim or is_mutated_by(operation, args, t))
        ]
        if host_tensors:
            raise RuntimeError(f"Expected all tensors to be on the same device in {operation}")


def is_mutated_by(operation, args, tensor):
    return operation._schema.is_mutable and args[0] is tensor


def run_operation(operation, args, kwargs):
    if not (generators and torch.Tag.nondeterministic_seeded in operation.tags):
        return operation(*args, **kwargs)
    with torch.random.fork_rng([], device_type="cuda"):
        torch.set_rng_state(generators[0].get_state())
        result = operation(*args, **kwargs)
        generators[0].set_state(torch.get_rng_state())
    return result


def dispatch(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    validate_operation(operation, args, kwargs, tensors)
    if capturing_graphs:
        result = capturing_graphs[0].record(operation, args, kwargs)
    else:
        result = run_operation(operation, *tree_map(unwrap_to_host, (args, kwargs)))
    inputs_by_id = (
        {id(unwrap_to_host(tensor)): tensor for tensor in tensors} if operation._schema.is_mutable else {}
    )

    def wrap_output(value):
        is_host_value = not isinstance(value, torch.Tensor) or kwargs.get("device") == CPU
        return (
            value
            if is_host_value
            else inputs_by_id[id(value)]
            if id(value) in inputs_by_id
            else StrictTensor(value)
        )

    return tree_map(wrap_output, result)


def wrap_factory(operation):
    return lambda *args, **kwargs: StrictTensor(operation(*args, **kwargs | {"device": CPU}))


def copy_from(source, target, non_blocking=False):
    unwrap_to_host(target).copy_(unwrap_to_host(source))
    return target


library = torch.library.Library("aten", "IMPL")
for factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.start_step,
    aten.arange.default,
):
    library.impl(factory, wrap_factory(factory), "PrivateUse1")
library.impl("_copy_from", copy_from, "PrivateUse1")


def create_tensor(data, *, device=None, original=torch.tensor, **options):
    """Replace `torch.tensor`, which bypasses the dispatcher when it fills the new tensor."""
    is_strict = device is not None and torch.device(device).type == DEVICE.type
    return StrictTensor(original(data, **options)) if is_strict else original(data, device=device, **options)


def move_in_place(module, *args, original=torch.nn.Module.to, **options):
    """Preserve parameter identity, as a move to a GPU does, so that optimizer references stay valid."""
    module.zero_grad()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return original(module, *args, **options)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


torch.tensor, torch.nn.Module.to = create_tensor, move_in_place
importlib.import_module("torch.optim.optimizer")._get_fused_kernels_supported_devices = lambda: [
    "cpu",
    "strict",
]
importlib.import_module("ignite_es.training.optimizer_kernels")._is_supported = torch.is_floating_point


class FakeCUDAGraph:
    replay_count = 0

    def __init__(self):
        self.operations, self.snapshots = [], {}

    def record(self, operation, args, kwargs):
        def freeze_argument(value):
            if isinstance(value, StrictTensor):
                storage = value.values_.untyped_storage()
                self.snapshots.setdefault(storage.data_ptr(), (storage, storage.clone()))
            return value.clone() if type(value) is torch.Tensor else unwrap_to_host(value)

        args, kwargs = tree_map(freeze_argument, (args, kwargs))
        result = run_operation(operation, args, kwargs)
        if not operation.is_view:
            self.operations.append((operation, args, kwargs, result))
        return result

    @torch.no_grad()
    def replay(self):
        FakeCUDAGraph.replay_count += 1
        for operation, args, kwargs, result in self.operations:
            for old, new in zip(
                tree_leaves(result), tree_leaves(run_operation(operation, args, kwargs)), strict=True
            ):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)

    def pool(self):
        return None

    def capture_begin(self, **_):
        capturing_graphs.append(self)
        self.rng_state = generators[0].get_state()

    def capture_end(self):
        capturing_graphs.clear()
        generators[0].set_state(self.rng_state)
        for storage, snapshot in self.snapshots.values():  # A capture runs no kernel.
            storage.copy_(snapshot)


def patch_cuda_graphs(monkeypatch):
    def create_stream(*_):
        return types.SimpleNamespace(wait_stream=id)

    cuda = types.SimpleNamespace(
        Stream=create_stream,
        current_stream=create_stream,
        device=contextlib.nullcontext,
        stream=contextlib.nullcontext,
        CUDAGraph=FakeCUDAGraph,
        default_generators=[types.SimpleNamespace(clone_state=list)],
        empty_cache=list,
        memory_reserved=lambda _: 0,
        memory_allocated=lambda _: 0,
        mem_get_info=lambda _: (1, 1),
        get_sync_debug_mode=lambda: sync_debug_modes[-1],
        set_sync_debug_mode=sync_debug_modes.append,
    )
    monkeypatch.setattr("ignite_es.training.graphs.capture.cuda", cuda)
    monkeypatch.setattr("ignite_es.training.graphs.capture.DEVICE_TYPE", DEVICE.type)
    host_state = importlib.import_module("ignite_es.training.graphs.host_state")
    monkeypatch.setattr(host_state, "OPAQUE_TYPES", (*host_state.OPAQUE_TYPES, DeviceMemory))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", partial(bool, capturing_graphs))
    monkeypatch.setattr(sys.modules[__name__], "generators", [torch.Generator()])
