"""The torch function mode that sends a patched model's dropout calls to our kernels."""

import numbers
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode_temporarily

from maskless._mask import Key
from maskless.torch import _family
from maskless.torch._autograd import is_plain
from maskless.torch._dispatch import obstacle, warn_left_to_torch
from maskless.torch._functional import dropout
from maskless.torch._keys import draw_key
from maskless.torch._transformer import dropout_linear, scaled_dot_product_attention


def _drops(input: Any, p: Any, training: Any = True) -> bool:
    """Anything unusual, errors included, is for torch's own function."""
    return (
        bool(training)
        and isinstance(p, numbers.Real)
        and 0 < float(p) <= 1
        and input.is_floating_point() | input.is_complex()
    )


def _dropout(
    own: Callable[..., Tensor],
    ours: Callable[..., Tensor],
    input: Any,
    p: Any = 0.5,
    training: Any = True,
    inplace: bool = False,
) -> Tensor:
    return (
        ours(input, float(p), True, inplace)
        if _drops(input, p, training) and _recomputed_alike()
        else own(input, p, training, inplace)
    )


def _native_dropout(
    own: Callable[..., Tensor], ours: Callable[..., Tensor], inplace: bool, input: Any, p: Any, train: Any
) -> Tensor:
    return (
        ours(input, float(p), True, inplace)
        if _drops(input, p, train) and _recomputed_alike()
        else own(input, p, train)
    )


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    **options: Any,
) -> Tensor:
    # On a GPU, torch's flash kernel already draws its mask in registers.
    takes = query.is_cpu and _drops(query, dropout_p) and _recomputed_alike()
    attend = scaled_dot_product_attention if takes else F.scaled_dot_product_attention
    return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)


def adapter_dropout(x: Tensor, p: float) -> Tensor:
    """Dropout whose result tells the linear layer after it how to get by with `x` alone."""
    if not is_plain((x,)) or obstacle(x) or x.is_inference():
        return dropout(x, p)
    key = draw_key(None, x.device, plain=True)
    rng = Key(*key) if type(key) is tuple else key
    out = dropout(x, p, rng=rng)
    if not out.is_inference():
        out._maskless_source = x, p, rng, (x._version, out._version)  # type: ignore[attr-defined]
    return out


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    if not torch.compiler.is_compiling() and hasattr(input, "_maskless_source"):
        x, p, rng, versions = input._maskless_source
        untouched = versions == (x._version, input._version) and input.requires_grad == x.requires_grad
        unobserved = not (input._backward_hooks or input.retains_grad)  # its gradient will never exist
        if untouched and unobserved and weight.dim() == 2 and is_plain((weight, bias)) and _recomputed_alike():
            return dropout_linear(x, weight, bias, p, rng=rng)
    return F.linear(input, weight, bias)


def _check_key_padding_mask(*arguments: Any) -> None:
    if not torch.compiler.is_compiling():  # Dynamo cannot trace its message; a wrong shape still fails just after
        F._check_key_padding_mask(*arguments)  # type: ignore[attr-defined]


def _with_our_functions(function: Any) -> Any:
    """A mode is off inside a function that it has intercepted, so that function is copied with other globals."""
    ours: dict[str, Any] = {
        "dropout": partial(_dropout, F.dropout, dropout),
        "scaled_dot_product_attention": _attention,
        "_check_key_padding_mask": _check_key_padding_mask,
    }
    copy = types.FunctionType(function.__code__, function.__globals__ | ours, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


_FAMILY = ("dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_NATIVE: dict[str, Callable[..., Tensor]] = {
    "dropout": dropout,
    "alpha_dropout": _family.alpha_dropout,
    "feature_alpha_dropout": _family.feature_alpha_dropout,
}
_HANDLERS: dict[Any, Callable[..., Any]] = {
    F.dropout: partial(_dropout, F.dropout, dropout),
    **{getattr(F, name): partial(_dropout, getattr(F, name), getattr(_family, name)) for name in _FAMILY},
    **{
        getattr(torch, name + suffix): partial(_native_dropout, getattr(torch, name + suffix), ours, bool(suffix))
        for name, ours in _NATIVE.items()
        for suffix in ("", "_")
    },
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _with_our_functions(F.multi_head_attention_forward),
    F.linear: _linear,
}


class Takeover(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() and func is torch.ops.higher_order.tag_activation_checkpoint:
            return func(partial(_run_in_traced_checkpoint, args[0]), *args[1:], **(kwargs or {}))
        handler = _HANDLERS.get(func, func)
        if handler is not func and any(kind is not Tensor for kind in types):
            if func is not F.linear:
                warn_left_to_torch("a tensor subclass with its own __torch_function__")
            handler = func
        return handler(*args, **(kwargs or {}))


def _run_in_traced_checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo shows us a checkpoint as one call, inside which the mode is off and changing the modes is refused.

    The change is undone before the call returns, so it is safe.
    """
    unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return unchecked(run_taken_over, True, function, *args, **kwargs)


def run_taken_over(active: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with the mode on, or off. Off keeps the fast paths that torch's modules take in evaluation."""
    modes = _get_current_function_mode_stack()
    if active and not any(isinstance(mode, Takeover) for mode in modes):
        with Takeover():
            return function(*args, **kwargs)
    if not active and modes and isinstance(modes[-1], Takeover) and not torch.compiler.is_compiling():
        with _pop_mode_temporarily():
            return function(*args, **kwargs)
    return function(*args, **kwargs)


def _recomputed_alike() -> bool:
    """Make sure that a checkpoint's recomputation of this call, which runs during backward, will reach us too.

    A patched module turns the mode on by itself. That leaves checkpoints that began inside the innermost one, around
    a plain function or method: what they will call again is wrapped here.
    """
    if torch.compiler.is_compiling():
        return True
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not run_taken_over.__code__:
        if frame.f_globals is vars(torch.utils.checkpoint) and "gen" in frame.f_locals:
            _wrap(frame.f_locals["gen"].gi_frame.f_locals["new_frame"], "recompute_fn")
        elif frame.f_code is torch.autograd.Function.apply.__func__.__code__:  # type: ignore[attr-defined]
            if frame.f_locals["cls"] is not torch.utils.checkpoint.CheckpointFunction:
                warn_left_to_torch("tensors inside a custom autograd.Function, which may compute it again unpatched,")
                return False
        elif frame.f_code is torch.utils.checkpoint.CheckpointFunction.forward.__code__:
            _wrap(frame.f_locals["ctx"], "run_function")
        frame = frame.f_back
    return frame is not None and frame.f_locals["active"]


def _wrap(owner: Any, name: str) -> None:
    function = getattr(owner, name)
    if getattr(function, "func", None) is not run_taken_over:
        setattr(owner, name, partial(run_taken_over, True, function))
