"""Two pretend accelerators, `pretend:0` and `pretend:1`: host memory under another name, with a GPU's rules.

As on CUDA, an operation refuses tensors of several devices, and a generator of the host. As on Apple's MPS, there is
no float64. The tensors are plain ones, so autograd, views, `.numpy()` and `nn.Module.to` treat them as a GPU's.
What this cannot show is a GPU's kernels, its memory, and branches for `cuda` alone.

Call `install` before any other library is imported, in a process of its own: a backend cannot be removed.
"""

import ctypes
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "pretend"
HOST = torch.device("cpu")
HOST_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
DLPACK_HOST, DLPACK_EXTENSION = 1, 12
VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to", "set_"}
"""Operations that never touch the data, so that the host's kernels serve as they are."""
INDEXING = {"index", "index_put_", "_index_put_impl_"}
"""Operations that take their indices from the host too."""

_kernels = torch.library.Library("aten", "IMPL")
_device_generators = {}
_HostGenerator = torch.Generator
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Backend(_DummyBackendModule):
    """What `torch.cuda` is for CUDA."""

    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, state, *_):
        torch.set_rng_state(state)

    def empty_cache(self):
        """There is no allocator."""


class _GeneratorType(type):
    """Stands in for `torch.Generator`, and remembers which generators were made for a pretend device."""

    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)

    def __call__(cls, device="cpu"):
        generator = _HostGenerator()
        if torch.device(device).type == NAME:
            _device_generators[generator._cdata] = generator
        return generator


def _relabelled(tensor, device):
    """The same memory on `device`, by rewriting the device in a DLPack header. It follows the pointer to the data."""
    capsule = torch._C._to_dlpack(tensor)
    header = (ctypes.c_int32 * 2).from_address(_capsule_address(capsule, b"dltensor") + 8)
    header[:] = (DLPACK_HOST, 0) if device.type == "cpu" else (DLPACK_EXTENSION, device.index or 0)
    return torch._C._from_dlpack(capsule)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _on_host(value):
    if isinstance(value, torch.device):
        return HOST
    return _relabelled(value, HOST) if _is_ours(value) else value


def _on_device(tensor, device):
    if tensor.dtype == torch.float64:
        raise TypeError(f"Cannot make a float64 tensor on {device}, which has no such type.")
    return _relabelled(tensor, device)


def _device_of(operation, name, args, kwargs):
    """The one device that an operation runs on. A tensor of the host may take part if it is a single number."""
    if name in INDEXING:
        indexed, indices, *rest = args
        if not _is_ours(indexed):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        args = (indexed, list(filter(_is_ours, indices)), *rest)
    leaves = tree_leaves((args, kwargs))
    devices = {each.device for each in leaves if isinstance(each, torch.Tensor) and (each.ndim or not each.is_cpu)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} found {devices}")
    if any(isinstance(each, _HostGenerator) and each._cdata not in _device_generators for each in leaves):
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu' in {operation}")
    return kwargs.get("device") or devices.pop()


def _kernel(operation, name):
    """A kernel that checks the devices, and runs the host's on the same memory."""
    schema = operation._schema.arguments
    tensor_places = [place for place, argument in enumerate(schema) if str(argument.type) == "Tensor"]
    outputs = [argument.name for argument in schema if argument.is_out]

    def run(*args, **kwargs):
        device = _device_of(operation, name, args, kwargs)
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        unsized = [key for key in outputs if not kwargs[key].numel()]  # the kernel resizes these, so it must own them
        host_kwargs |= {key: torch.empty(0, dtype=kwargs[key].dtype) for key in unsized}
        pairs = zip(tree_leaves((host_args, host_kwargs)), tree_leaves((args, kwargs)), strict=True)
        given = {id(host): ours for host, ours in pairs if _is_ours(ours)}
        # A number that torch had wrapped in a tensor reaches Python as a plain one, and needs another overload.
        has_number = any(isinstance(args[place], int | float) for place in tensor_places if place < len(args))
        result = (operation.overloadpacket if has_number else operation)(*host_args, **host_kwargs)
        for key in unsized:
            _adopt(kwargs[key], host_kwargs[key])

        def returned(value):
            if id(value) in given:
                return given[id(value)]
            return _on_device(value, device) if isinstance(value, torch.Tensor) else value

        return tree_map(returned, result)

    return run


def _adopt(tensor, host):
    """Point `tensor` at the memory of `host`."""
    new = _on_device(host, tensor.device)
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    set_storage.redispatch(HOST_KERNELS, tensor, new.untyped_storage(), 0, new.shape, new.stride())
    return tensor


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    fresh = torch.empty(size, dtype=tensor.dtype)
    kept = min(tensor.numel(), fresh.numel())
    fresh.view(-1)[:kept] = _on_host(tensor).reshape(-1)[:kept]
    return _adopt(tensor, fresh)


def _copy(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


def _register(overload):
    """Give the pretend devices an operation, such as `add.Tensor`, that has a kernel of its own on the host."""
    name, _, variant = overload.partition(".")
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{overload}")
    if name in ("resize_", "_fused_sdp_choice") or not has("CPU") or has("CompositeImplicitAutograd"):
        return
    operation = getattr(getattr(torch.ops.aten, name), variant or "default")
    kernel = partial(operation.redispatch, HOST_KERNELS) if name in VIEWS else _kernel(operation, name)
    _kernels.impl(overload, kernel, "PrivateUse1")


def _in_this_thread(backward):
    """Autograd has a worker for the first pretend device alone, and `inference_mode(False)` turns workers back on."""

    def run(*args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            return backward(*args, **kwargs)

    return run


def install():
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd._engine_run_backward = _in_this_thread(torch.autograd._engine_run_backward)
    torch.accelerator.empty_cache = lambda: None
    torch.Generator = _GeneratorType("Generator", (), {})
    _kernels.impl("_copy_from", _copy, "PrivateUse1")
    _kernels.impl("resize_", _resize, "PrivateUse1")
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("aten::"):
            _register(qualified.removeprefix("aten::"))
