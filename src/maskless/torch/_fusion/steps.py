"""Holds what fused code calls. That puts off a chain of calls as `Step`s, and hands the last one to a function here.

The function runs one kernel if every step turns out to be as expected, and otherwise makes the calls as written.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskless.torch import _stand_ins
from maskless.torch._fusion import products
from maskless.torch._fusion.parts import activation_of, as_in_first_run, call_of
from maskless.torch._internals import PLAIN_TYPES, is_saved_by_its_producer
from maskless.torch._operations.elementwise import PLAIN_DROPOUT, BiasActDropout, BiasDropoutAdd
from maskless.torch._operations.linear import DROPOUT_LINEAR
from maskless.torch._operations.norm import DropoutAddNorm
from maskless.torch._runtime import ambient
from maskless.torch._runtime.autocast import autocast, autocast_widens
from maskless.torch._runtime.devices import is_too_small_to_gain, suits_kernels
from maskless.torch._runtime.dispatch import dispatch
from maskless.torch._runtime.draws import usual_draw
from maskless.torch._runtime.operation import Operation
from maskless.torch._sites.catalogue import torch_name
from maskless.torch._snapshots import snapshot

_Result = TypeVar("_Result")
OPENED = "_maskless_opened_"  # This prefix names a pair: a method, and its twin which puts off its last dropout.
TORCHS = (F.dropout if torch_name(F.dropout) == "dropout" else None,)  # `rebind` does not look inside a tuple.
# Below this many elements, making a dropped tensor again costs more Python time than its memory is worth.
_LEAST_REMEMBERED = 1 << 15

add, iadd, mul, truediv, matmul = operator.add, operator.iadd, operator.mul, operator.truediv, operator.matmul
dropout = _stand_ins.functional(F.dropout, _stand_ins.FUNCTIONAL["dropout"], True)  # A step has this for `F.dropout`.


class Step(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def later(function: Callable[..., object], /, *args: object, **kwargs: object) -> Step:
    return Step(function, args, kwargs)


def functional(is_torchs: bool, as_written: Callable[..., object]) -> Callable[..., object]:
    """Returns our dropout for a call of `F.dropout`, or the call as written if someone has wrapped that function."""
    return dropout if as_in_first_run(as_written.__code__, is_torchs) else as_written


def softmax(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Takes the place of the tensor's method."""
    return x.softmax(*args, **kwargs)


def opened(module: nn.Module, name: str) -> Callable[..., object]:
    """Returns a method that ends in dropout in the form that returns the step, unless it has been replaced."""
    pair = getattr(type(module), OPENED + name, None)
    if pair is None or name in module.__dict__ or getattr(type(module), name) is not pair[0]:
        return getattr(module, name)
    return functools.partial(pair[1], module)


def _run(value: object) -> Any:
    if type(value) is not Step:
        return value
    return value.function(*[_run(each) for each in value.args], **value.kwargs)


def _options_of(
    input: object, p: float = 0.5, training: bool = True, inplace: bool = False
) -> tuple[float, bool, bool]:
    return p, training, inplace


def _rate(step: object) -> float:
    """Returns the rate of a step of dropout that drops and does nothing else, and 0 for anything else."""
    if type(step) is not Step:
        return 0.0
    if step.function is dropout:
        p, training, inplace = _options_of(*step.args, **step.kwargs)
    elif getattr(step.function, "training", False) and call_of(step.function) == "dropout":
        p, training, inplace = step.function.p, True, step.function.inplace
    else:
        return 0.0
    return float(p) if not inplace and _stand_ins.is_dropping(p, training) and not torch.jit.is_tracing() else 0.0


def _in_place_of(dropped: Step, function: Callable[..., _Result], *args: object) -> _Result:
    """Calls what draws the mask of this step of dropout, whose module is not called."""
    is_keyed = dropped.function is not dropout and ambient.chooser.is_keying()
    return ambient.run_with("module", dropped.function, function, *args) if is_keyed else function(*args)


def _launch(dropped: Step, p: float, operation: Operation, *inputs: Tensor | None) -> Tensor:
    return _in_place_of(dropped, dispatch, operation, inputs, usual_draw(p), None)[0]


def _suit_kernels(first: Any, *others: Any) -> bool:
    """Tells whether these are plain tensors on one device that our kernels take. All but the first may be None."""
    if type(first) not in PLAIN_TYPES or not suits_kernels(first):
        return False
    for each in others:
        if each is not None and (
            type(each) not in PLAIN_TYPES or not suits_kernels(each) or each.device != first.device
        ):
            return False
    return True


def _takes(dropped: Any, *others: Any) -> bool:
    """Tells whether a fused kernel drops this tensor. If not, the chain's own dropout decides who draws."""
    return _suit_kernels(dropped, *others) and not is_too_small_to_gain(dropped)


def _is_sum(step: object) -> bool:
    return type(step) is Step and (step.function is add or step.function is iadd)


def _dropped_sum(step: Step) -> tuple[Any, Any, float]:
    """Returns a sum's step of dropout, its residual and the rate, which is 0 if the kernels cannot take the sum."""
    if not _is_sum(step):
        return None, None, 0.0
    dropped, residual = step.args if type(step.args[0]) is Step else step.args[::-1]
    p = _rate(dropped)
    x = dropped.args[0] if p else None
    suits = residual is not None and _takes(x, residual) and x.shape == residual.shape  # type: ignore[union-attr]
    return dropped, residual, p if suits and (step.function is add or x.dtype is residual.dtype) else 0.0  # type: ignore[union-attr]


def finish_add(step: Step) -> object:
    dropped, residual, p = _dropped_sum(step)
    if p:  # Torch's sum has the layout of its first term, and models count on that.
        x = dropped.args[0]
        first = x if type(step.args[0]) is Step else residual
        if first.is_contiguous() or x.stride() == residual.stride():
            return _launch(dropped, p, BiasDropoutAdd(first.is_contiguous()), x, None, residual)
    return _run(step)


def finish_norm(step: Step) -> object:
    norm, (total,) = step.function, step.args
    dropped, residual, p = _dropped_sum(total)
    name = call_of(norm) if p else ""
    if name in ("layer_norm", "rms_norm") and type(norm.eps) is float and norm.eps >= 0:
        x, weight, bias = dropped.args[0], norm.weight, norm.bias if name == "layer_norm" else None
        # Our result is contiguous. So is that of torch's layer norm, but its RMS norm keeps the layout.
        keeps_layout = name == "layer_norm" or (x.is_contiguous() and residual.is_contiguous())
        is_by_row = x.dim() and tuple(norm.normalized_shape) == tuple(x.shape[-1:])
        if keeps_layout and is_by_row and _suit_kernels(x, weight, bias):
            operation = DropoutAddNorm(norm.eps, name == "layer_norm", autocast_widens(name, x))
            return _launch(dropped, p, operation, x, None, residual, weight, bias)
    return norm(finish_add(total) if _is_sum(total) else _run(total))


def _is_worth_remembering(x: Tensor) -> bool:
    return products.can_remember((x,)) and x.requires_grad and x.numel() >= _LEAST_REMEMBERED


def finish_factor(step: Step, is_wanted: object = True) -> object:
    """Runs a dropout whose result goes straight to a product. Unless that result `is_wanted`, it stays a step."""
    return finish_activation(step, is_factor=True) if is_wanted else step


def finish_activation(step: Step, is_factor: bool = False) -> object:
    """Runs a dropout, and the activation before it if there is one."""
    p = _rate(step)
    if not p:
        return _run(step)
    x = step.args[0]
    activation = activation_of(x.function, x.kwargs) if type(x) is Step and len(x.args) == 1 else None
    if activation is not None:
        inner = x.args[0]
        # We save the activation's input. Torch's ReLU does not, so that must be one which nobody else can edit.
        is_private = type(inner) is Step and call_of(inner.function) == "linear"
        before = finish_product(inner) if type(inner) is Step else inner
        if (is_private or activation != "relu") and _takes(before):
            if is_factor and _is_worth_remembering(before):
                return _in_place_of(step, products.drop_and_remember, BiasActDropout(activation), before, usual_draw(p))
            return _launch(step, p, BiasActDropout(activation), before, None)
        x = Step(x.function, (before,), x.kwargs)
    x = _run(x)
    if is_factor and _takes(x) and _is_worth_remembering(x) and is_saved_by_its_producer(x):
        return _in_place_of(step, products.drop_and_remember, PLAIN_DROPOUT, x, usual_draw(p))
    return step.function(x, *step.args[1:], **step.kwargs)


def _is_product(step: object) -> bool:
    if type(step) is not Step or len(step.args) != 2 or step.kwargs:
        return False
    if step.function is matmul or torch_name(step.function) == "matmul":
        return True
    return torch_name(step.function) == "bmm" and getattr(step.args[1], "ndim", 0) == 3


def finish_product(step: Step) -> Any:
    """Runs a linear layer or a matrix product, whose first factor may have been dropped."""
    first, out = _run(step.args[0]), None
    if type(first) is Tensor and _is_worth_remembering(first):
        if len(step.args) == 1 and call_of(step.function) == "linear":
            out = products.linear(first, step.function.weight, step.function.bias)
        elif _is_product(step):
            out = products.matmul(first, step.args[1])
    return step.function(first, *step.args[1:], **step.kwargs) if out is None else out


def finish_adapter(step: Step) -> object:
    layer, (dropped,) = step.function, step.args
    p = _rate(dropped)
    if p and call_of(layer) == "linear":
        x, weight, bias = dropped.args[0], layer.weight, layer.bias
        if _takes(x, weight, bias) and products.can_remember((x, weight, bias)) and x.numel():
            sample, weight, bias = autocast(x, x.new_empty(0), weight, bias)
            if sample.dtype is weight.dtype and x.shape[-1:] == weight.shape[1:]:
                return _launch(dropped, p, DROPOUT_LINEAR, snapshot(x, weight.dtype), weight, bias)
    return _run(step)


def _is_softmax_of_rows(step: object) -> bool:
    if type(step) is not Step or not (step.function is softmax or torch_name(step.function) == "softmax"):
        return False
    options = [*step.args[1:], *step.kwargs.values()]
    return len(options) == 1 and type(options[0]) is int and options[0] == -1 and "_stacklevel" not in step.kwargs


def _attend(step: Step, p: float) -> Tensor | None:
    """Runs `dropout(softmax(query @ transposed_key * scale + biases)) @ value` as one kernel, or returns None."""
    scores, value, biases, scale = step.args[0].args[0].args[0], step.args[1], [], 1.0
    while _is_sum(scores) and type(scores.args[0]) is Step:
        scores, bias = scores.args
        biases.append(bias)
    while type(scores) is Step and (scores.function is mul or scores.function is truediv):
        factor = scores.args[1]
        if type(factor) not in (int, float) or not factor:
            return None
        scores, scale = scores.args[0], scale * factor if scores.function is mul else scale / factor
    if not _is_product(scores) or not all(_suit_kernels(each) for each in (*scores.args, value, *biases)):
        return None
    query, transposed_key = scores.args
    if query.dim() < 3 or not query.shape[:-2] == transposed_key.shape[:-2] == value.shape[:-2]:
        return None
    return _in_place_of(
        step.args[0], _stand_ins.attend_with_biases, (query, transposed_key.mT, value), biases, p, scale
    )


def finish_attention(step: Step) -> object:
    dropped = step.args[0]
    p = _rate(dropped)
    out = _attend(step, p) if p and _is_product(step) and _is_softmax_of_rows(dropped.args[0]) else None
    if out is not None:
        return out
    return finish_product(Step(step.function, (finish_factor(dropped), *step.args[1:]), step.kwargs))


def run_sequence(self: nn.Sequential, input: object) -> object:
    """Takes the place of `nn.Sequential.forward`, and fuses each dropout with the modules beside it."""
    modules = list(self)
    drops = [isinstance(module, nn.Dropout) for module in modules] + [False, False]
    for place, module in enumerate(modules):
        if drops[place]:
            is_factor = place + 1 < len(modules) and call_of(modules[place + 1]) == "linear"
            input = finish_activation(Step(module, (input,), {}), is_factor)
        elif drops[place + 1] or (drops[place + 2] and isinstance(module, nn.Linear)):
            input = Step(module, (input,), {})
        else:
            input = finish_product(Step(module, (input,), {})) if drops[place - 1] else module(input)
    return input
