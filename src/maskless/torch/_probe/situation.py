"""Sums up a call's inputs and its modules. What a trial has found is kept under that summary."""

from collections.abc import Collection
from itertools import islice
from numbers import Number

from torch import Tensor, nn

from maskless.torch._internals import has_own_hooks, is_compiled_module
from maskless.torch._probe.findings import code_in

ENTRY_BY_SAMPLE = object()  # This stands for a list with as many entries as there are samples, and not all alike.
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training", "_buffers", "_modules"}
_MOST_ITEMS, _MOST_LEVELS = 32, 3
SMALL = 4  # A number up to this may choose an axis or a mode. A greater one may be a count of steps, or a length.


def summary_of(value: object, batch: int, levels: int = _MOST_LEVELS) -> object:
    """Leaves out lengths and rates, which may change at every step, but keeps what could change a call's course."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int | float):
        return value if -SMALL <= value <= SMALL and value == int(value) else "number", value == batch
    if isinstance(value, Tensor):
        shape = [] if value.is_nested else [2 if size == batch else int(size == 1) for size in value.shape]
        return value.dtype, value.device, *shape
    if isinstance(value, dict) and levels:
        return tuple([summary_of(part, batch, levels - 1) for part in islice(value.values(), _MOST_ITEMS)])
    if isinstance(value, tuple | list) and levels:
        if len(value) == batch and len({part if isinstance(part, Number | str) else id(part) for part in value}) > 1:
            return ENTRY_BY_SAMPLE
        return tuple([summary_of(part, batch, levels - 1) for part in value[:_MOST_ITEMS]])
    return id(value) if isinstance(value, nn.Module) else getattr(value, "__code__", type(value))


def _state_of(module: nn.Module, batch: int) -> object:
    own = [
        summary_of(value, batch)
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE and not name.startswith("_maskless")
    ]
    return type(module), has_own_hooks(module), is_compiled_module(module), *own


def state_of(modules: Collection[nn.Module], batch: int) -> tuple[object, ...]:
    classes = {id(type(module)): type(module) for module in modules}
    code = [code_in(owner) for cls in classes.values() for owner in cls.__mro__[:-1] if owner is not nn.Module]
    return *code, *[_state_of(module, batch) for module in modules]
