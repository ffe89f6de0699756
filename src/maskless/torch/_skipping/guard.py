"""Watches a trial run, and stops it before anything that would be seen outside, or that a subset cannot repeat."""

import contextlib
import threading
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from maskless.torch._internals import (
    Args,
    Kwargs,
    Operator,
    TrialMode,
    arguments_by_name,
    has_own_hooks,
    is_compiled_module,
    written_by,
)
from maskless.torch._sites.watching import FRESH_KEY, drawn_by
from maskless.torch._skipping.situation import leaves_of

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
BATCH_NORM = "it has a batch norm, which mixes samples in training"
HOOKS = "a module in it has hooks, which expect the whole batch"
COMPILED = "torch.compile needs fixed shapes"
_NARROW = (torch.float16, torch.bfloat16)
_READING_VALUES = ("_local_scalar_dense", "equal", "is_nonzero", "item", "allclose")


class Refusal(BaseException):
    """Says why a branch must run whole. It is no `Exception`, so that the branch's own handlers let it pass."""


def _storages(tree: object) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in leaves_of(tree) if isinstance(each, Tensor)]


class Guard(TrialMode):
    """Runs dropout at a rate of 0, so that results can be compared."""

    def __init__(self, modules: Collection[nn.Module], gate: nn.Module | None) -> None:
        super().__init__()
        self._modules, self._gate, self._thread = set(map(id, modules)), gate, threading.get_ident()
        self._made, self._keys = weakref.WeakSet[torch.UntypedStorage](), weakref.WeakSet[torch.UntypedStorage]()
        self._depth = 0  # This counts the modules that are running.
        self.derived = weakref.WeakSet[torch.UntypedStorage]()  # This memory holds values that depend on the samples.
        self.shared_axes: list[list[int] | None] = []  # There is an entry for each call of ours that would drop.
        self.operators: set[str] = set()
        self.draws_outside_modules = self.has_narrow_floats = False

    def _enter(self, module: nn.Module, *rest: object) -> None:
        if threading.get_ident() == self._thread:
            if has_own_hooks(module) or is_compiled_module(module):
                raise Refusal(HOOKS if has_own_hooks(module) else COMPILED)
            if isinstance(module, BATCH_NORMS) and module.training:
                raise Refusal(BATCH_NORM)
            if module is self._gate:  # The drop path draws before its branch here, so their keys would be swapped.
                raise Refusal("it calls its own drop path")
            if id(module) not in self._modules and any(True for _ in (*module.parameters(), *module.buffers())):
                raise Refusal(f"it calls a {type(module).__name__} from elsewhere, whose mode could change unseen")
            self._depth += 1

    def _leave(self, module: nn.Module, *rest: object) -> None:
        self._depth -= threading.get_ident() == self._thread

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._leave), self:
            yield

    def _check(self, func: Operator, name: str, arguments: dict[str, Any], is_derived: bool) -> None:
        if "c10d" in func.namespace:
            raise Refusal("it talks to other processes")
        if any(each not in self._made for each in _storages(written_by(func, arguments))):
            raise Refusal(BATCH_NORM if "batch_norm" in name else "it changes its input or a buffer in place")
        if is_derived and name in _READING_VALUES:
            raise Refusal("its course depends on its samples' values")

    def _without_drawing(
        self, func: Operator, name: str, arguments: dict[str, Any], is_drawing: bool
    ) -> dict[str, Any]:
        """Returns the arguments to change so that the call draws nothing."""
        if func.namespace == "maskless" and arguments.get("p"):
            self.shared_axes.append(arguments.get("shared_axes"))
            if arguments["rng"].untyped_storage() not in self._keys:
                raise Refusal("it drops with a key or ids of its own")
            return {"p": 0.0}
        rate = "p" if name == "native_dropout" else "dropout_p"  # On a GPU, `patch` leaves attention to torch.
        if is_drawing and rate not in arguments:
            raise Refusal(f"it draws random numbers with {name}")
        return {rate: 0.0} if arguments.get(rate) else {}

    def __torch_dispatch__(self, func: Operator, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        arguments, read = arguments_by_name(func, args, kwargs), _storages([args, kwargs])
        is_derived = any(each in self.derived for each in read)
        self._check(func, name, arguments, is_derived)
        drawn = drawn_by(func, args, kwargs) if torch.Tag.nondeterministic_seeded in func.tags else None
        if drawn is not None and drawn.kind == FRESH_KEY and arguments.get("generator") is None:
            self.draws_outside_modules |= not self._depth
            key = torch.zeros(arguments["size"], dtype=torch.int64, device=arguments["device"])
            self._keys.add(key.untyped_storage())
            return key
        changed = self._without_drawing(func, name, arguments, drawn is not None)
        if name == "_to_copy" and not (arguments["dtype"] or arguments["self"].dtype).is_floating_point:
            changed["self"] = arguments["self"].nan_to_num()  # An index made of NaN would stop a GPU for good.
        args = [changed.pop(each, value) for each, value in zip(arguments, args, strict=False)]
        out = func(*args, **kwargs | changed)
        self._made.update(each for each in _storages(out) if each not in read)
        if is_derived and not name.startswith("new_") and not name.endswith("_like"):
            self.derived.update(_storages(out))
        self.operators.update([] if func.is_view else [name])
        self.has_narrow_floats |= any(getattr(each, "dtype", None) in _NARROW for each in leaves_of(out))
        return out
