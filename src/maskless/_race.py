"""Checks each kernel on a device against the reference, and races it against torch, for `python -m maskless`."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import maskless.torch as ml
from maskless import _reference as reference
from maskless._core.mask import Ints
from maskless.compat import xetla

_P, _KEY, _WIDTH, _TOKENS = 0.1, 7, 768, 128
_TOLERANCE = 0.02  # This is a share of the result's norm. Rounding to bfloat16 gives 0.002, and a wrong mask 0.2.
_Arrays = Sequence[np.ndarray]


class _Case(NamedTuple):
    """A shape's first axis is the batch if it is -1. The reference takes the inputs, a mask and the rate."""

    shapes: list[Ints]
    ours: Callable[..., Tensor]
    torchs: Callable[..., Tensor]
    forward: Callable[..., np.ndarray]
    backward: Callable[..., _Arrays]
    dropped: Ints = (-1, _TOKENS, _WIDTH)


def _norm_backward(dy: np.ndarray, *given: np.ndarray, mask: np.ndarray, p: float) -> _Arrays:
    x, residual, weight, _ = given
    h = reference.bias_dropout_add(x, None, residual, mask, p)
    dh, dweight, dbias = reference.norm_backward(dy, h, weight, 1e-5, True)
    return reference.dropout(dh, mask, p), dh, dweight, dbias


_ROWS, _COLUMNS, _HEADS = (-1, _TOKENS, _WIDTH), (_WIDTH,), (-1, 3, 512, 64)
_attention_backward = partial(reference.attention_backward, scale=1 / 8)
_CASES = {
    "dropout": _Case(
        [_ROWS],
        partial(ml.dropout, p=_P),
        partial(F.dropout, p=_P),
        reference.dropout,
        lambda dy, x, **how: [reference.dropout(dy, **how)],
    ),
    "bias_dropout_add": _Case(
        [_ROWS, _COLUMNS, _ROWS],
        partial(ml.bias_dropout_add, p=_P),
        lambda x, bias, residual: F.dropout(x + bias, _P) + residual,
        reference.bias_dropout_add,
        lambda dy, *given, **how: [*reference.bias_dropout_add_backward(dy, **how), dy],
    ),
    "bias_act_dropout": _Case(
        [_ROWS, _COLUMNS],
        partial(ml.bias_act_dropout, activation="gelu", p=_P),
        lambda x, bias: F.dropout(F.gelu(x + bias), _P),
        partial(reference.bias_act_dropout, activation="gelu"),
        partial(reference.bias_act_dropout_backward, activation="gelu"),
    ),
    "dropout_add_layer_norm": _Case(
        [_ROWS, _ROWS, _COLUMNS, _COLUMNS],
        partial(ml.dropout_add_layer_norm, p=_P),
        lambda x, residual, *affine: F.layer_norm(F.dropout(x, _P) + residual, _COLUMNS, *affine),
        lambda x, r, w, b, **how: reference.norm(reference.bias_dropout_add(x, None, r, **how), w, b, 1e-5, True),
        _norm_backward,
    ),
    "softmax_dropout": _Case(
        [_ROWS],
        partial(ml.softmax_dropout, p=_P),
        lambda x: F.dropout(x.softmax(-1), _P),
        reference.softmax_dropout,
        lambda *given, **how: reference.softmax_dropout_backward(*given, **how)[:1],
    ),
    "dropout_linear": _Case(
        [_ROWS, (16, _WIDTH), (16,)],
        partial(ml.dropout_linear, p=_P),
        lambda x, weight, bias: F.linear(F.dropout(x, _P), weight, bias),
        reference.dropout_linear,
        lambda dy, x, weight, bias, **how: reference.dropout_linear_backward(dy, x, weight, **how),
    ),
    "attention": _Case(
        [_HEADS] * 3,
        partial(ml.scaled_dot_product_attention, dropout_p=_P),
        partial(F.scaled_dot_product_attention, dropout_p=_P),
        partial(reference.attention, scale=1 / 8),
        lambda *given, **how: _attention_backward(*given, **how)[:3],
        (-1, 3, 512, 512),
    ),
    "attention with a bias": _Case(
        [*[_HEADS] * 3, (3, 512, 512)],
        partial(ml.scaled_dot_product_attention, dropout_p=_P),
        partial(F.scaled_dot_product_attention, dropout_p=_P),
        lambda q, k, v, bias, **how: reference.attention(q, k, v, scale=1 / 8, attn_mask=bias, **how),
        lambda *given, **how: _attention_backward(*given[:4], attn_mask=given[4], **how),
        (-1, 3, 512, 512),
    ),
}


def _sized(shape: Ints, batch: int) -> Ints:
    return tuple(batch if size == -1 else size for size in shape)


def _random(shape: Ints, device: torch.device) -> Tensor:
    return torch.randn(shape, device=device).bfloat16().requires_grad_()


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def _is_right(case: _Case, device: torch.device) -> bool:
    inputs = [_random(_sized(shape, 2), device) for shape in case.shapes]
    out = case.ours(*inputs, rng=_KEY)
    dy = _random(out.shape, device)
    arrays, how = list(map(_array, inputs)), {"mask": reference.keep_mask(_sized(case.dropped, 2), _P, _KEY), "p": _P}
    expected = case.forward(*arrays, **how), *case.backward(_array(dy), *arrays, **how)
    for found, right in zip(map(_array, (out, *torch.autograd.grad(out, inputs, dy))), expected, strict=True):
        right = right.sum(0) if right.ndim > found.ndim else right
        if not np.linalg.norm(found - right) <= _TOLERANCE * np.linalg.norm(right):
            return False
    return True


def _times(case: _Case, device: torch.device, batch: int) -> list[float]:
    """Returns the medians of our time and torch's, forward and backward. They take turns, after one warm-up."""
    inputs = [_random(_sized(shape, batch), device) for shape in case.shapes]
    dy, calls = torch.randn_like(case.ours(*inputs)), 10 if device.type == "cuda" else 1

    def time_of(function: Callable[..., Tensor]) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            gradients = torch.autograd.grad(function(*inputs), inputs, dy)
        gradients[0][(0,) * inputs[0].dim()].item()  # That waits for any kind of device.
        return (time.perf_counter() - start) / calls

    turns = [[time_of(case.ours), time_of(case.torchs)] for _ in range(1 + max(3, calls))]
    return [statistics.median(each) for each in zip(*turns[1:], strict=True)]


def _are_masks_right(device: torch.device) -> bool:
    by_sample = ml.keep_mask((2, 37, 129), _P, rng=_KEY, samples=[5, 2**40], device=device)
    xetla.MaskGen(64, 16, 32, 8)(tiled := torch.empty(37, 129, dtype=torch.uint8, device=device), _P, _KEY)
    expected = reference.keep_mask((2, 37, 129), _P, _KEY, samples=[5, 2**40])
    expected_tiled = reference.tile_mask((37, 129), _P, (16, 64), (8, 32), 1, _KEY, 0, 16)
    return np.array_equal(_array(by_sample), expected) and np.array_equal(_array(tiled), expected_tiled)


def _rows(device: torch.device, batch: int) -> Iterator[tuple[str, str, str, str, str]]:
    checks = {name: partial(_is_right, case) for name, case in _CASES.items()}
    for name, check in (checks | {"masks by sample, XeTLA": partial(_are_masks_right)}).items():
        try:
            is_right = check(device)
            ours, torchs = _times(_CASES[name], device, batch) if is_right and name in _CASES else (0.0, 0.0)
        except Exception as error:  # The table must go on, whatever failed.
            yield name, f"FAILED: {error!r:.300}", "", "", ""
        else:
            timings = (f"{ours * 1e3:.3f}", f"{torchs * 1e3:.3f}", f"{ours / torchs:.2f}") if ours else ("", "", "")
            yield name, "ok" if is_right else "WRONG", *timings


def report(device: torch.device) -> bool:
    """Prints the table, and tells whether all was well. A kernel's failure is not, though its result may be right."""
    batch, is_well = 128 if device.type == "cuda" else 2, True
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    print(f"\n{name}: bfloat16, p = {_P}, forward and backward at {_sized(_ROWS, batch)}, or {_sized(_HEADS, batch)}\n")
    line = "| {:24} | {:6} | {:>8} | {:>9} | {:>12} |".format
    print(line("operation", "result", "ours, ms", "torch, ms", "ours / torch"))
    print(line(*("-" * width for width in (24, 6, 8, 9, 12))))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ml.MasklessWarning)
        for row in _rows(device, batch):
            print(line(*row), flush=True)
            is_well &= row[1] == "ok"
    complaints = [str(each.message) for each in caught if each.category is ml.MasklessWarning]
    print(*complaints, sep="\n")
    return is_well and not complaints
