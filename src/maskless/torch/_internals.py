"""Holds torch's private names, except for tracing. Without one, a slower public route is taken, or import fails."""

import ctypes
import functools
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import Function, forward_ad
from torch.nn.modules import module as _modules

Operator = torch._ops.OpOverload  # A dispatch mode is given one of these, with the arguments of its call.
Args = Sequence[object]
Kwargs = dict[str, object] | None
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., object])


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _require(name: str) -> Any:
    found = _find(name)
    if found is None:
        raise ImportError(f"maskless needs {name}, which torch {torch.__version__} does not have")
    return found


_require("torch.autograd.forward_ad:_current_level")
_require("torch:Tensor._version")
_require("torch:Tensor._base")
_require("torch.nn.modules.module:_global_backward_pre_hooks")
_saved_tensor_hooks = _require("torch:_C._autograd._top_saved_tensors_default_hooks")
_current_node = _require("torch:_C._current_autograd_node")
_is_forward_mode_allowed = _require("torch:_C._is_fwd_grad_enabled")
without_dispatch_modes = _require("torch:_C._DisableTorchDispatch")
next_node_number: Callable[[], int] = _require("torch:_C._autograd._get_sequence_nr")
_transforms = _require("torch:_C._functorch.get_interpreter_stack")
_leave_transforms = _require("torch:_C._functorch.pop_dynamic_layer_stack_and_undo_to_depth")
_leave_dispatch_mode = _require("torch.utils._python_dispatch:_pop_mode")
outside_dispatch_modes = _require("torch.utils._python_dispatch:_disable_current_modes")  # New ones work inside it.
below_autograd = _require("torch:_C._AutoDispatchBelowAutograd")
DispatchMode: Any = _require("torch.utils._python_dispatch:TorchDispatchMode")
BatchNorm: Any = _require("torch.nn.modules.batchnorm:_BatchNorm")
_dispatch_modes = _require("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
is_profiling: Callable[[], bool] = _find("torch.autograd:_profiler_enabled") or (lambda: True)
has_context: Callable[[int], bool] = _find("torch:_C._cuda_hasPrimaryContext") or (lambda gpu: True)

_has_kernel = _require("torch:_C._dispatch_has_kernel_for_dispatch_key")
# The only rule that autocast has for any of these is to compute in float32. Which have it depends on the release.
FLOAT32_UNDER_AUTOCAST = frozenset(
    (device, name)
    for device in ("cpu", "cuda", "mps", "xpu")
    for name in ("softmax.int", "layer_norm", "rms_norm")
    if _has_kernel(f"aten::{name}", f"Autocast{device.upper()}")
)

_keys_of = _find("torch:_C._dispatch_keys")
_thread_keys = _find("torch:_C._dispatch_tls_local_include_set")
_parse_key = _find("torch:_C._dispatch_key_parse")
_KeySet = _find("torch:_C.DispatchKeySet")
_bits_of = _find("torch:_C.DispatchKeySet.raw_repr")
_HAS_KEYS = all((_keys_of, _thread_keys, _parse_key, _KeySet, _bits_of))


def _bits(*names: str) -> int:
    """Returns these dispatch keys' bits. A key that this torch does not know adds none, so fewer calls are plain."""
    keys = [_parse_key(name) for name in names] if _HAS_KEYS else []
    return functools.reduce(operator.or_, (_KeySet(key).raw_repr() for key in keys if key is not None), 0)


_OTHER_BITS = ~_bits("CPU", "CUDA", "AutogradCPU", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView", "BackendSelect")
_MODE_BITS = _bits("Python", "PythonTLSSnapshot")
_is_compiling = torch.compiler.is_compiling
PLAIN_TYPES = (Tensor, nn.Parameter)
# An operator's kernel must be registered under these for `torch.func` to see its Function, and for the older vmap.
TRANSFORM_KEY, OLD_VMAP_KEY = "FuncTorchDynamicLayerFrontMode", "Batched"
# Dynamo cannot trace the message of this helper of `multi_head_attention_forward`. A wrong shape still fails after it.
UNTRACEABLE_CHECK = "_check_key_padding_mask"
# Compilation, checkpoint wrappers and the first FSDP hold the module that they stand for under these names.
WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_plain(tensors: Sequence[Tensor | None], key: object = None) -> bool:
    """Tells whether these are ordinary tensors with memory behind them, and nothing is tracing or transforming."""
    return plain_layouts((*tensors, key) if isinstance(key, Tensor) else tensors) is not None


def plain_layouts(tensors: Sequence[Tensor | None]) -> tuple[object, ...] | None:
    """Returns all of these tensors' properties that an operation's choices can depend on, or None unless plain."""
    if _is_compiling() or forward_ad._current_level >= 0 or not _HAS_KEYS or _bits_of(_thread_keys()) & _OTHER_BITS:
        return None
    layouts: list[object] = []
    for tensor in tensors:
        if tensor is None:
            layouts.append(None)
        elif type(tensor) not in PLAIN_TYPES or _bits_of(_keys_of(tensor)) & _OTHER_BITS:
            return None
        else:
            layouts += tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu or tensor.device, tensor.requires_grad
    return tuple(layouts)


def is_real(tensors: Sequence[object]) -> bool:
    """Answers as `is_plain` does, but allows forward mode, and a dispatch mode such as a FLOP counter.

    It does not ask `is_compiling`, which is also true while another thread compiles.
    """
    if torch.compiler.is_dynamo_compiling() or not _HAS_KEYS or _bits_of(_thread_keys()) & _OTHER_BITS & ~_MODE_BITS:
        return False
    return all(
        each is None or (type(each) in PLAIN_TYPES and not _bits_of(_keys_of(each)) & _OTHER_BITS) for each in tensors
    )


def with_side_effects(function: Callable[..., _Result], *args: object) -> _Result:
    """Calls a function whose change is undone later. Inside a checkpoint, Dynamo would otherwise refuse it."""
    if torch.compiler.is_dynamo_compiling():
        return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)
    return function(*args)


def is_transforming() -> bool:
    return _transforms() is not None


def is_vmapping() -> bool:
    return is_transforming() and any(each.key().name == "Vmap" for each in _transforms())


def thread_restorer() -> Callable[[], None]:
    """Returns a function that takes this thread out of all that it enters later, since a Ctrl-C can stop an exit."""
    transforms, modes, has_gradients = len(_transforms() or ()), len(_dispatch_modes()), torch.is_grad_enabled()

    def restore() -> None:
        _leave_transforms(transforms)
        for _ in _dispatch_modes()[modes:]:
            _leave_dispatch_mode()
        torch.set_grad_enabled(has_gradients)

    return restore


def running_node_number() -> int | None:
    """Returns the number of the autograd node whose backward is running on this thread, if there is one."""
    node = _current_node()
    return None if node is None else node._sequence_nr()


def nodes_since(first: int, result: Tensor) -> set[Any]:
    """Returns the autograd nodes that lead to the result, and that this thread has made from that number on."""
    waiting: list[Any] = [result.grad_fn]  # Reading this makes a new node for a view whose base has changed.
    numbers, found = range(first, next_node_number()), set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node._sequence_nr() in numbers:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def is_norm_in_training(node: Any) -> bool:
    """Takes a batch norm's node. `SyncBatchNorm` has one of its own, with no flag, and only in training."""
    return getattr(node, "_saved_training", node.name().startswith("Sync"))


def shape_of_result(node: Any) -> Sequence[int]:
    """Reading a saved tensor instead would make a checkpoint recompute."""
    return node._input_metadata[0].shape


def set_reported_seed(seed: int) -> None:
    """Changes what `torch.initial_seed` gives, which is the first word of the generator's state, and not its stream."""
    state = torch.default_generator.get_state()
    word = ctypes.c_uint64.from_address(state.data_ptr())
    if word.value != torch.default_generator.initial_seed():
        raise RuntimeError(f"keyed does not know the layout of a generator's state in torch {torch.__version__}")
    word.value = seed
    torch.default_generator.set_state(state)


def cpu_generator_state() -> bytes:
    """Returns where the generator's stream stands. That leaves out the first word, which is only the reported seed."""
    state = torch.default_generator.get_state()
    return ctypes.string_at(state.data_ptr() + 8, state.nbytes - 8)


def words_between(before: bytes, after: bytes) -> int:
    """Counts the words drawn between two generator states, modulo the 624 that the generator makes at a time."""
    return (int.from_bytes(before[:4], sys.byteorder) - int.from_bytes(after[:4], sys.byteorder)) % 624


def is_inductors_seed(name: str, arguments: dict[str, object]) -> bool:
    """Inductor's kernels make their own random numbers, from seeds that are drawn like this."""
    return name == "randint" and arguments.get("low") == -(2**63)


def is_inductors_mask_kernel(name: str) -> bool:
    """Inductor names a kernel after the operators in it."""
    return "_fused_" in name and ("native_dropout" in name or "bernoulli" in name)


def check_installable() -> None:
    if not _HAS_KEYS or not hasattr(torch.ops.aten.dropout.default, "_dispatch_cache"):
        raise RuntimeError(f"install needs dispatch key sets and caches, which torch {torch.__version__} does not have")


def forget_kernel_choices(name: str) -> None:
    """Clears the compiler's memory of an operator's kernel. With a removed one, results would have no gradient."""
    getattr(torch.ops.aten, name).default._dispatch_cache.clear()


def direct_apply(function: type[Function]) -> Callable[..., Any]:
    """Returns `apply` without the microseconds that it spends for torch.func, which a plain call has ruled out."""
    return getattr(super(Function, function), "apply", function.apply)


def version_of(tensor: Tensor) -> int | None:
    """Returns the count of in-place edits, or None for an inference tensor, which has no count."""
    return None if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """Returns the tensor that this one is a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def has_hooks(module: nn.Module) -> bool:
    """Tells whether calling the module does more than call its `forward`."""
    return bool(
        has_own_hooks(module)
        or module._compiled_call_impl is not None
        or _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
    )


def has_own_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def global_hooks() -> list[Callable[..., object]]:
    """Returns the hooks that run for every module."""
    forward = _modules._global_forward_hooks, _modules._global_forward_pre_hooks
    backward = _modules._global_backward_hooks, _modules._global_backward_pre_hooks
    return [hook for hooks in (*forward, *backward) for hook in hooks.values()]


def is_compiled_module(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or is_compiled_wrapper(module)


def is_replica(module: nn.Module) -> bool:
    """`DataParallel` makes such copies for each step, and runs them on threads that share the CPU's generator."""
    return "_is_replica" in vars(module)


@functools.lru_cache(maxsize=4096)
def written_by(overload: Operator) -> list[str]:
    """Names the arguments that a call may write to."""
    arguments = getattr(getattr(overload, "_schema", None), "arguments", ())
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


def hooks_of(module: nn.Module) -> list[Callable[..., object]]:
    """Returns the module's own hooks on its forward pass."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    return tensor._backward_hooks or {}


def pack_hook() -> Callable[..., object] | None:
    """Returns the innermost hook that packs saved tensors, or None. Each run of a checkpoint has its own."""
    return (_saved_tensor_hooks(True) or (None,))[0]


def may_be_checkpointed() -> bool:
    """Tells whether code runs under a pack hook, or in a `Function`'s `forward`, as in a reentrant checkpoint."""
    return pack_hook() is not None or not (_is_forward_mode_allowed() or torch.is_inference_mode_enabled())


def is_saved_by_its_producer(tensor: Tensor) -> bool:
    """Tells whether autograd holds this memory already, and so forbids editing it, as it does after a ReLU."""
    return _saves_its_result(type(base_of(tensor).grad_fn))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _saves_its_result(node: type) -> bool:
    return hasattr(node, "_saved_result") or hasattr(node, "_saved_output")


def runs_while_tracing(function: _Function) -> _Function:
    """Acts as `torch.compiler.assume_constant_result`, but imports no Dynamo. An ignored mark breaks the graph."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@runs_while_tracing
def is_exporting() -> bool:
    """In torch 2.11, Dynamo takes torch's own function to be true whenever it traces."""
    return torch.compiler.is_exporting()


def is_compiled_function(function: Callable[..., object]) -> bool:
    return function.__globals__.get("__name__", "").startswith("torch._dynamo")


def is_compiled_wrapper(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" and isinstance(getattr(module, "_orig_mod", None), nn.Module)


def materialise_causal_bias(bias: object, device: torch.device) -> Tensor:
    if not hasattr(bias, "_materialize"):
        raise TypeError(f"attn_mask must be a plain tensor with torch {torch.__version__}, got a CausalBias")
    return bias._materialize(device)


def broadcast_from_first(tensor: Tensor, mesh: "torch.distributed.device_mesh.DeviceMesh", dimension: int) -> Tensor:
    from torch.distributed import _functional_collectives as collectives  # This is slow to import.

    return collectives.wait_tensor(collectives.broadcast(tensor, 0, (mesh, dimension)))


def flop_registries() -> Iterable[dict[object, Callable[..., object]]]:
    """Returns the active FLOP counters' formulas. The public way to add one imports Triton, which takes 0.3 s."""
    counters = [getattr(mode, "counter", None) for mode in _dispatch_modes()]
    return [counter.flop_registry for counter in counters if hasattr(counter, "flop_registry")]  # type: ignore[union-attr]


def arguments_by_name(overload: Operator, args: Args, kwargs: dict[str, object]) -> dict[str, Any]:
    """Returns the arguments of a call that a dispatch mode sees, defaults included."""
    schema = overload._schema.arguments
    defaults = {each.name: each.default_value for each in schema}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def has_dropout_argument(operator: object) -> bool:
    return "dropout" in str(getattr(operator, "_schema", ""))


child_slots: Callable[[nn.Module], dict[str, nn.Module | None]] = operator.attrgetter("_modules")


def children_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, this gives a child under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def enters_compiled_code(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


class TrialMode(DispatchMode):
    """Serves as the base of dispatch modes that watch a trial."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing compiles on a trial's thread, and asking Dynamo to stay away would import it."""
        return False
