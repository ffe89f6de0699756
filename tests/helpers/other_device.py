"""Makes torch's spare device type, privateuseone, work under the name "other", with ordinary tensors in host memory.

As on a real device, an operation refuses tensors of two devices, and draws from a generator of the device's own.
Registering it cannot be undone, so only a process whose `MASKLESS_TEST_DEVICE` names it imports this.
"""

import contextlib
import ctypes

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

NAME = "other"
GENERATOR = torch.Generator()
sent_bytes = []
_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_DLPACK_CPU, _DLPACK_OTHER = 1, 12
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Module(backend_registration._DummyBackendModule):
    def get_rng_state(self, device=None):
        return GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        GENERATOR.set_state(state)

    def manual_seed_all(self, seed):
        GENERATOR.manual_seed(seed + 1)

    def device(self, device):
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def _relabelled(tensor, kind):
    """The same memory on another device. Forward mode's zeros have none."""
    if tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    ctypes.c_int32.from_address(_capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)).value = kind
    return torch.utils.dlpack.from_dlpack(capsule)


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return _relabelled(value, _DLPACK_CPU) if isinstance(value, torch.Tensor) and not value.is_cpu else value


def _compute(operator, *args, **kwargs):
    if operator.is_view or operator.overloadpacket is torch.ops.aten.set_:
        return operator.redispatch(_CPU_KEYS, *args, **kwargs)
    given = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    assert not [each for each in given if each.is_cpu and each.dim()], f"{operator} got tensors on two devices"
    # Relabelled memory cannot grow, so an empty tensor that may be resized gets a new one in its place.
    hosts = {id(each): _on_host(each) if each.numel() else torch.empty(each.shape, dtype=each.dtype) for each in given}
    host_args, host_kwargs = pytree.tree_map(lambda each: hosts.get(id(each), _on_host(each)), (args, kwargs))
    with torch.random.fork_rng([], enabled=(draws := torch.Tag.nondeterministic_seeded in operator.tags)):
        if draws:
            torch.set_rng_state(GENERATOR.get_state())
        # A number that torch had wrapped in a tensor reaches us unwrapped, and needs another overload.
        pairs = zip(operator._schema.arguments, args, strict=False)
        is_unwrapped = any(str(each.type) == "Tensor" and not isinstance(value, torch.Tensor) for each, value in pairs)
        results = (operator.overloadpacket if is_unwrapped else operator)(*host_args, **host_kwargs)
        if draws:
            GENERATOR.set_state(torch.get_rng_state())

    def on_device(result):
        own = next((each for each in given if hosts[id(each)] is result), None)
        if own is None:
            return _relabelled(result, _DLPACK_OTHER)
        return own if own.shape == result.shape else own.set_(_relabelled(result, _DLPACK_OTHER))

    return pytree.tree_map_only(torch.Tensor, on_device, results)


def _copy(target, source, non_blocking=False):
    if source.is_cpu:
        sent_bytes.append(source.nbytes)
    _on_host(target).copy_(_on_host(source))
    return target


backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
_FALLBACKS = torch.library.Library("_", "IMPL")
_FALLBACKS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("copy_", _copy, "PrivateUse1")
for _name in torch._C._dispatch_get_all_op_names():
    _space, _, _overloaded = _name.partition("::")
    if _space == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(_name, "CPU"):
        _base, _, _overload = _overloaded.partition(".")
        _operator = getattr(getattr(torch.ops.aten, _base), _overload or "default")
        _LIBRARY.impl(_overloaded, lambda *a, _operator=_operator, **k: _compute(_operator, *a, **k), "PrivateUse1")
