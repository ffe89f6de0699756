"""Tells which of torch's functions are dropout, and which draw random numbers."""

import functools
from types import BuiltinFunctionType, FunctionType

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution

from maskless.torch import _stand_ins
from maskless.torch._code import bytecode
from maskless.torch._code.references import package_of, resolve
from maskless.torch._internals import runs_while_tracing

DROPOUT, ATTENTION, REGISTERED_ATTENTION, DROP_PATH = "dropout", "attention", "registered attention", "drop path"
MULTI_HEAD = "multi_head_attention_forward"
RECURRENT = "recurrent dropout"
DROPOUT_MODULES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
ONE_NUMBER = "one number"  # Layer drop draws a single number, which is no mask.


@runs_while_tracing
def torch_name(function: object) -> str:
    """Returns the name of one of torch's own functions, or "". A wrapper may copy the name, but not the origin."""
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ if (function.__module__ or "").partition(".")[0] == "torch" else ""
    if isinstance(function, FunctionType) and function.__globals__ is vars(F):
        return function.__code__.co_name if function.__code__.co_filename == F.__file__ else ""
    return ""


def is_stock_forward(function: object, owner: str) -> bool:
    """Tells whether this is torch's own `forward` of the module class with this name."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_qualname == f"{owner}.forward" and function.__module__.startswith("torch.nn.")


def kind_by_name(name: str) -> str:
    if name in (_stand_ins.SDPA, MULTI_HEAD):
        return ATTENTION
    return DROPOUT if name in _stand_ins.FUNCTIONAL or name.removesuffix("_") in _stand_ins.NATIVE else ""


@functools.lru_cache(maxsize=4096)
def is_random(name: str) -> bool:
    """Tells whether torch marks its operator of this name as one that uses a generator."""
    operator = getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, each) for each in getattr(operator, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)


def gives_a_mask(name: str) -> bool:
    """Tells whether this operator or distribution draws decisions to keep or drop, and not just numbers."""
    return "bernoulli" in name.lower() or "dropout" in name


def _random_methods(function: FunctionType) -> set[str]:
    return {name for name in bytecode.names(function.__code__) if hasattr(Tensor, name) and is_random(name)}


def draws_in(function: FunctionType) -> set[str]:
    """Returns the names of torch's random functions in the function's own code, but not the dropout that we replace."""
    draws = _random_methods(function)
    for load in bytecode.loads(function.__code__):
        found, path = resolve(function, load.reference), load.reference.path
        if "aten" in path[:-1]:
            draws.update(filter(is_random, path[path.index("aten") + 1 :][:1]))
        elif isinstance(found, type) and issubclass(found, Distribution):
            if {"sample", "rsample"} & bytecode.names(function.__code__):
                draws.add(found.__name__)
        elif isinstance(found, FunctionType) and package_of(found) == "torch" and not kind_by_name(found.__name__):
            if is_random(found.__name__) or _random_methods(found):
                draws.add(found.__name__)
        elif (name := torch_name(found)) and is_random(name) and not kind_by_name(name):
            draws.add(ONE_NUMBER if load.asks_for_one_element else name)
    return draws
