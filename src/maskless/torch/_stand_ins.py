"""Makes stand-ins for torch's dropout functions. Each hands any unusual call to the function that it replaces."""

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from maskless.torch import _family
from maskless.torch._functional import dropout, dropout_of_checked
from maskless.torch._internals import PLAIN_TYPES
from maskless.torch._runtime import ambient
from maskless.torch._runtime.autocast import autocast
from maskless.torch._runtime.devices import is_left_to_torch, is_too_small_to_gain, obstacle, warn_left_to_torch
from maskless.torch._runtime.dispatch import dispatch
from maskless.torch._runtime.draws import usual_draw
from maskless.torch._runtime.operation import Tensors
from maskless.torch._snapshots import own_copies, snapshot
from maskless.torch._transformer import check_attention

Function = Callable[..., Tensor]
SDPA = "scaled_dot_product_attention"


def has_own_functions(x: object) -> bool:
    """Tells whether this is a tracer's proxy, or a tensor subclass, that wants to see torch's function."""
    if x is None or type(x) in PLAIN_TYPES:
        return False
    return getattr(type(x), "__torch_function__", None) not in (None, nn.Parameter.__torch_function__)


def is_dropping(p: object, training: object) -> bool:
    return training is True and (type(p) is float or isinstance(p, numbers.Real)) and 0 < float(p) <= 1


def drops(x: object, p: object, training: object = True) -> bool:
    """Tells whether the call drops anything, and is one that we take."""
    if not is_dropping(p, training) or (type(x) is not Tensor and not isinstance(x, Tensor)):
        if training and isinstance(p, Tensor):
            ambient.chooser.refuse("its rate is a tensor", "Give the rate as a float")
        return False
    is_foreign = type(x) is not Tensor and has_own_functions(x)
    reason = "a tensor subclass with its own __torch_function__" if is_foreign else obstacle(x)
    if reason:
        warn_left_to_torch(reason)
    return not reason and (x.is_cpu or not (is_too_small_to_gain(x) or is_left_to_torch(x.device)))


def functional(own: Function, ours: Function, default: bool) -> Function:
    """Makes a stand-in for `F.dropout` or one of its family. `default` is the default of its `training`."""

    def stand_in(input: Tensor, p: float = 0.5, training: bool = default, inplace: bool = False) -> Tensor:
        if training is not False and drops(input, p := ambient.site_rate(p, training), training):
            return ours(input, float(p), True, inplace)
        return own(input, p, training, inplace)

    return stand_in


def native(own: Function, name: str) -> Function:
    """Makes a stand-in for the operator of this name, which is attention, or `torch.dropout` or one of its family."""
    if name == SDPA:
        return _attention(own)
    ours, inplace = OPERATORS[name.removesuffix("_")], name.endswith("_")

    def stand_in(input: Tensor, p: float, train: bool) -> Tensor:
        p = ambient.site_rate(p, train)
        return ours(input, float(p), True, inplace) if drops(input, p, train) else own(input, p, train)

    return stand_in


def _attention(own: Function) -> Function:
    def stand_in(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: object = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: object,
    ) -> Tensor:
        if type(dropout_p) is float and not dropout_p:  # It may never have had dropout, so it gets no other rate.
            return own(query, key, value, attn_mask, dropout_p, is_causal, **options)
        dropout_p = ambient.site_rate(dropout_p, dropout_p)
        out = _attend((query, key, value, attn_mask), dropout_p, is_causal, options)
        if out is not None:
            return out
        if is_dropping(dropout_p, True):
            ambient.chooser.refuse(
                "our attention does not take its arguments",
                "Call maskless.torch's own function there, whose error says why",
            )
        return own(query, key, value, attn_mask, dropout_p, is_causal, **options)

    return stand_in


def _takes_attention(query: Tensor) -> bool:
    """On a GPU, torch's flash kernel already draws its mask in registers, but it takes no key."""
    return query.is_cpu or ambient.chooser.is_keyed_here(query.device)


def _attend(inputs: Tensors, p: float, is_causal: bool, options: dict[str, Any]) -> Tensor | None:
    query, *_, attn_mask = inputs
    if not (isinstance(query, Tensor) and _takes_attention(query) and drops(query, p)):
        return None
    if any(map(has_own_functions, inputs)) or (is_causal and attn_mask is not None):
        return None
    if options and not options.keys() <= {"scale", "enable_gqa"}:
        return None
    try:
        scale, enable_gqa = options.get("scale"), options.get("enable_gqa", False)
        operation, inputs = check_attention(inputs, is_causal, scale, enable_gqa)
    except (TypeError, ValueError):
        return None  # Torch accepts it after all, or raises its own error.
    # Torch's GPU kernels save their inputs and keep the query's layout, as ours do. Its other attention with dropout
    # saves none of them and gives a contiguous result, so models are free to edit the former and to view the latter.
    is_like_torchs = query.is_cuda and query.dtype is not torch.float64
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs):
        mask = None if attn_mask is None else snapshot(attn_mask, autocast(query, attn_mask.new_empty(0))[0].dtype)
        inputs = *(inputs[:3] if is_like_torchs else own_copies(inputs[:3])), mask
    else:
        inputs = *inputs[:3], *autocast(query, attn_mask)
    out = dispatch(operation, inputs, usual_draw(float(p)), None)[0]
    return out if is_like_torchs else out.contiguous()


def attend_with_biases(inputs: Sequence[Tensor], biases: list[Tensor], p: float, scale: float) -> Tensor | None:
    """Runs attention that a model writes out by hand. Returns None to leave it to the model's own code."""
    if not _takes_attention(inputs[0]):
        return None
    try:
        for bias in biases or [None]:  # type: ignore[list-item]
            operation, checked = check_attention((*inputs, bias), False, scale, False)
    except (TypeError, ValueError):
        return None
    mask = functools.reduce(operator.add, biases) if biases else None
    if torch.is_grad_enabled() and any(each.requires_grad for each in (*inputs, *biases)):
        checked = *own_copies(checked[:3]), snapshot(biases[0], biases[0].dtype) if len(biases) == 1 else mask
    else:
        checked = *checked[:3], mask
    return dispatch(operation, checked, usual_draw(p), None)[0].contiguous()


def _feature_dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    return dropout(x, p, training, inplace, shared_axes=_family.feature_axes(x, 2, drops=True))


NATIVE: dict[str, Function] = {
    "dropout": dropout_of_checked,
    "alpha_dropout": _family.alpha_dropout,
    "feature_alpha_dropout": _family.feature_alpha_dropout,
}
OPERATORS = NATIVE | {"feature_dropout": _feature_dropout}
FUNCTIONAL = NATIVE | {"dropout1d": _family.dropout1d, "dropout2d": _family.dropout2d, "dropout3d": _family.dropout3d}
