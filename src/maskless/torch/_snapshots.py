"""Copies the tensors that we save for backward and torch would not, so that the caller may still edit them."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from maskless.torch._internals import in_forward_mode, is_plain, is_real, is_saved_by_its_producer, version_of
from maskless.torch._runtime import devices

# This maps a storage to what was last copied from it, and to the copy's storage, which only autograd keeps alive.
_COPIES: weakref.WeakKeyDictionary[UntypedStorage, tuple[object, weakref.ref[UntypedStorage]]] = (
    weakref.WeakKeyDictionary()
)


class _CopyOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor, values: list[Tensor]) -> Tensor:
        return values[0]

    @staticmethod
    def backward(ctx: object, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


def snapshot(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `x` in this dtype, safe from later edits. Calls on the same unedited tensor share one copy."""
    if not is_real((x,)) or in_forward_mode():
        return x.to(dtype)
    if x.numel() < devices.LEAST_FUSED:  # Looking for a way round a copy takes longer than making it.
        return x.to(dtype, memory_format=torch.contiguous_format, copy=True)
    if dtype is x.dtype and is_saved_by_its_producer(x):
        return x
    compact = x[tuple(slice(None if stride else 1) for stride in x.stride())] if 0 in x.stride() else x
    # Selective checkpointing counts on seeing the same operations in both runs.
    copy = _shared_copy(compact, dtype) if is_plain((x,)) else _copy(compact, dtype)
    if compact is not x:
        copy = copy.expand(x.shape)
    # The copy is joined to `x` itself. Through `compact`, an expanded axis's gradient would all land on index 0.
    return _CopyOf.apply(x, [copy]) if x.requires_grad else copy


def own_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Does what `snapshot` does for tensors that no other call is likely to take, without looking for a shared copy."""
    if not is_real(tensors[:1]) or in_forward_mode():
        return list(tensors)
    copies: dict[int, Tensor] = {}
    for x in tensors:
        if id(x) not in copies:
            is_usual = x.numel() < devices.LEAST_FUSED or not (0 in x.stride() or is_saved_by_its_producer(x))
            copies[id(x)] = x.clone(memory_format=torch.contiguous_format) if is_usual else snapshot(x, x.dtype)
    return [copies[id(x)] for x in tensors]


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)


def _is_unedited(x: Tensor, copy: Tensor) -> bool:
    """Edits through `.data` or NumPy pass the version counter by, and an old graph may still hold the copy.

    Comparing would make the host wait for a GPU, so there only autograd's own intermediate results are trusted.
    """
    return torch.equal(copy, x.to(copy.dtype)) if x.is_cpu else x.grad_fn is not None


def _shared_copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    state = x.data_ptr(), x.shape, x.stride(), x.dtype, dtype, version_of(x)
    copied, reference = _COPIES.get(x.untyped_storage(), (None, None))
    storage = reference() if reference and copied == state else None
    copy = None if storage is None else x.new_empty(0, dtype=dtype).set_(storage).view(x.shape)
    if copy is None or not _is_unedited(x, copy):
        copy = _copy(x, dtype)
        _COPIES[x.untyped_storage()] = state, weakref.ref(copy.untyped_storage())
    return copy
