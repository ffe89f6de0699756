"""Explains the arguments that many functions share, once, so that `help` on any of them is complete."""

import inspect
import textwrap
from collections.abc import Callable
from typing import TypeVar

_Function = TypeVar("_Function", bound=Callable[..., object])

_DATA = "float16, bfloat16, float32 or float64 data, of any shape and strides."
_RATE = "The chance that an element is dropped, from 0 to 1."
_SHARED = {
    "x": _DATA,
    "input": _DATA,
    "p": _RATE,
    "training": "If false, nothing is drawn or dropped. The rest of the operation still applies.",
    "inplace": "Write the result over the input, and return that.",
    "bias": "Added to each row before dropout, so as long as the last axis; or None.",
    "residual": "Added after dropout, with the input's shape; or None.",
    "activation": '"relu", "gelu" (with erf), "gelu_tanh" or "silu".',
    "rng": (
        "Which mask. An int, a `Key`, or an int64 tensor of one or two values gives that very mask on every call. A "
        "NumPy or torch generator gives the next key. None gives a fresh one: for tensors, from torch's default "
        "generator, and for arrays, from the system's entropy."
    ),
    "shared_axes": "Axes along which one decision holds. (2, 3) drops whole channels of (N, C, H, W).",
    "mode": (
        '"upscale_in_train" multiplies kept values by 1 / (1 - p). "downscale_in_infer" leaves them alone, and '
        "multiplies by 1 - p when not training."
    ),
    "shard": "A `Shard` that places the input in a larger tensor, whose mask it then gets its part of.",
    "samples": (
        "One integer id in [0, 2**63) for each index of axis 0. A sample's mask then depends on the key and its id, "
        "and not on its row, the batch, or padding at the end of an axis."
    ),
    "out": "Where to write the result, with its shape and dtype. It may be an input, but may not overlap one.",
    "shape": "The mask's shape.",
    "dtype": "A bool, integer or float dtype for the mask.",
    "packed": "Whether the mask is a flat uint8 buffer with one bit for each element, the lowest bit first.",
    "mask": "Anything but 0 keeps. It has the input's shape, unless it is packed.",
    "attn_mask": "Broadcasts to the weights. A boolean one is true where attention is allowed; any other is added.",
    "is_causal": "Hide the keys after each query. The diagonal starts at the top left of the whole tensor.",
}


def explained(**own: str) -> Callable[[_Function], _Function]:
    """Add an entry for each argument to the docstring, from `own` or else from the shared ones."""

    def decorate(function: _Function) -> _Function:
        texts = _SHARED | own
        entries = [
            textwrap.fill(f"{name}: {texts[name]}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for name in inspect.signature(function).parameters
        ]
        summary, _, rest = inspect.cleandoc(function.__doc__ or "").partition("\n\n")
        function.__doc__ = "\n".join([summary, "", "Args:", *entries, "", rest]).rstrip()
        return function

    return decorate
