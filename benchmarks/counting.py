"""A GPU that only counts: tensors on the meta device, whose live storages are added up after every operation.

Floats have shapes and no values. Integers that came from the host keep theirs, so that indices and masks still work.
Where the code reads a value that was never computed, it gets a stand-in: see `made_up`.
"""

import math
import weakref
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE, HOST = torch.device("meta"), torch.device("cpu")
BLOCK = 512  # bytes, to which CUDA's allocator rounds
MASK_ALIGNMENT = 8

aten = torch.ops.aten
READS = {aten._local_scalar_dense.default, aten.equal.default}
SHAPED_BY_VALUES = {aten.nonzero.default, aten._unique2.default}
WITH_SCRATCH = {aten.logsumexp.default}
"""Operations whose kernel makes a temporary as large as their input."""


@cache
def _noise(dtype):
    return (0.1 + torch.rand(1 << 20, generator=torch.Generator().manual_seed(0))).to(dtype)


def made_up(tensor):
    """Every test is true, which selects the most. Integers count up. Floats are noise that takes no room if large."""
    if tensor.dtype == torch.bool:
        return torch.ones(tensor.shape, dtype=torch.bool)
    if not tensor.is_floating_point():
        return torch.arange(tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
    overlapping = _noise(tensor.dtype).as_strided(tensor.shape, [1] * tensor.ndim)
    return overlapping if tensor.numel() > 1 << 16 else overlapping.clone(memory_format=torch.contiguous_format)


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return tuple(_mapped(function, each) for each in value)
    return function(value)


def _on_device(value):
    """The device's tensors among nested arguments or results."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _on_device(each)]
    return [value] if isinstance(value, torch.Tensor) and value.is_meta else []


def _outline(value):
    """All of an argument that can decide a result's shape."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return type(value), value


def _key(tensor):
    return tensor.untyped_storage()._cdata


class Counter(TorchDispatchMode):
    """`live` is the bytes that the device holds now, and `peaks` the most that it held in each stage."""

    def __init__(self):
        super().__init__()
        self.live, self.peaks, self.stage, self.is_paused = 0, {}, "", False
        self.sizes, self.known = {}, {}
        """By storage: its bytes, and the values of those that hold known integers."""
        self.layouts = {}

    def begin(self, stage):
        self.stage = stage
        self._note(self.live)

    @contextmanager
    def paused(self):
        """Tensors that are made within the block take no room, for meta tensors that do not stand for a GPU's."""
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs, target = _on_device([args, tuple(kwargs.values())]), kwargs.get("device")
        if not inputs and target != DEVICE:
            return operation(*args, **kwargs)
        if operation in READS:
            return self._on_host(operation, args, kwargs)
        if operation is aten._to_copy.default and target == HOST:
            return self._values(args[0]).to(kwargs.get("dtype") or args[0].dtype)
        result = self._run(operation, args, kwargs, inputs)
        for tensor in _on_device(result):
            self._count(tensor)
        self._note(self.live + (inputs[0].nbytes if operation in WITH_SCRATCH else 0))
        return result

    def _run(self, operation, args, kwargs, inputs):
        if operation.is_view:
            return operation(*args, **kwargs)
        if operation._schema.is_mutable:
            if all(_key(tensor) in self.known for tensor in inputs):
                self._on_host(operation, args, kwargs)
            else:
                self.known.pop(_key(inputs[0]), None)
            return operation(*args, **kwargs)
        if operation in SHAPED_BY_VALUES:
            return _mapped(self._uploaded, self._on_host(operation, args, kwargs))
        if operation is aten.index.Tensor:
            args = args[0], [part for index in args[1] for part in self._without_mask(index)]
        result = self._shaped(operation, args, kwargs, inputs)
        is_whole = not any(tensor.is_floating_point() for tensor in _on_device(result))
        if is_whole and all(_key(tensor) in self.known for tensor in inputs):
            return _mapped(self._uploaded, self._on_host(operation, args, kwargs))
        return result

    def _shaped(self, operation, args, kwargs, inputs):
        """The result without values. Meta kernels are slow and layers repeat, so each layout is worked out once."""
        call = operation, _mapped(_outline, args), _mapped(_outline, tuple(kwargs.items()))
        if call not in self.layouts:
            result = operation(*args, **kwargs)
            if not isinstance(result, torch.Tensor) or _key(result) in map(_key, inputs):
                return result
            self.layouts[call] = result.shape, result.stride(), result.dtype
        shape, stride, dtype = self.layouts[call]
        return torch.empty_strided(shape, stride, dtype=dtype, device=DEVICE)

    def _without_mask(self, index):
        is_mask = index is not None and index.dtype == torch.bool
        return self._values(index).nonzero(as_tuple=True) if is_mask else [index]

    def _on_host(self, operation, args, kwargs):
        options = {name: HOST if name == "device" else self._values(value) for name, value in kwargs.items()}
        return operation(*_mapped(self._values, args), **options)

    def _values(self, value):
        if not (isinstance(value, torch.Tensor) and value.is_meta):
            return value
        if (storage := self.known.get(_key(value))) is None:
            return made_up(value)
        return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())

    def _uploaded(self, values):
        tensor = torch.empty(values.shape, dtype=values.dtype, device=DEVICE)
        self.known[_key(tensor)] = values.clone(memory_format=torch.contiguous_format).untyped_storage()
        return tensor

    def _count(self, tensor):
        storage = tensor.untyped_storage()
        if storage._cdata not in self.sizes:
            size = 0 if self.is_paused else math.ceil(storage.nbytes() / BLOCK) * BLOCK
            self.sizes[storage._cdata] = size
            self.live += size
            weakref.finalize(storage, self._free, storage._cdata)

    def _free(self, key):
        self.live -= self.sizes.pop(key)
        self.known.pop(key, None)

    def _note(self, held):
        self.peaks[self.stage] = max(held, self.peaks.get(self.stage, 0))


def _fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """CUDA's memory-efficient kernel, which keeps no table of scores. As there, a ragged mask is copied and padded."""
    if attn_mask is not None:
        columns = attn_mask.shape[-1]
        attn_mask = attn_mask.to(query.dtype)
        if columns % MASK_ALIGNMENT:
            attn_mask = F.pad(attn_mask, (0, -columns % MASK_ALIGNMENT))[..., :columns]
        attn_mask = attn_mask.expand(*query.shape[:3], columns)
    return aten._scaled_dot_product_efficient_attention(query, key, value, attn_mask, query.requires_grad)[0]


class _FusedNorm(torch.autograd.Function):
    """CUDA's RMS norm, which keeps its input and a float32 number a token."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, gradient):
        return torch.empty_like(gradient)


@contextmanager
def counting():
    """Within the block, the meta device stands for a GPU, and the counter that this yields adds up its memory."""
    plain_tensor = torch.tensor

    def tensor(data, *, device=None, **options):
        """Made directly on the meta device, it would lose its values."""
        return plain_tensor(data, **options).to(device)

    with (
        patch("torch.tensor", tensor),
        patch.object(F, "scaled_dot_product_attention", _fused_attention),
        patch.object(F, "rms_norm", lambda x, **_: _FusedNorm.apply(x)),
        Counter() as counter,
    ):
        yield counter
