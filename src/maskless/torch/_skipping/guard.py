"""Watches a trial run, and stops it before anything that would be seen outside, or that a subset cannot repeat."""

import contextlib
import threading
from collections.abc import Collection, Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from maskless.torch._batch_norms import mixes_samples
from maskless.torch._internals import has_own_hooks, is_compiled_module
from maskless.torch._probe.trees import leaves_of, tensors_of
from maskless.torch._probe.watching import FRESH_KEY, Call, Marks, TrialWatcher
from maskless.torch._runtime.keys import in_backward

# A value comes from the samples' floats, from comparing or ranking those, or from the samples' integers alone.
Source = Literal["floats", "decisions", "integers"]
BATCH_NORM = "it has a batch norm, which mixes samples in training. A frozen one, in eval(), is fine"
HOOKS = "a module in it has hooks, which expect the whole batch. Remove them to skip it"
COMPILED = "a module in it is compiled by itself. Compile the module that holds the drop path in its place"
MIXES = "a sample's result depends on the rest of the batch, or on its place in it"
_NARROW = (torch.float16, torch.bfloat16)
_READING_VALUES = ("_local_scalar_dense", "equal", "is_nonzero", "item", "allclose")
_KEEPING_PLACES = ("_to_copy", "copy_", "clone", "_unsafe_view", "masked_fill", "masked_fill_", "where")
_ALONG_AXES = ("sum", "mean", "cumsum", "max", "min", "amax", "amin", "any", "all", "sort", "topk", "bincount")


class Refusal(BaseException):
    """Says why a branch must run whole. It is no `Exception`, so that the branch's own handlers let it pass."""


class Guard(TrialWatcher):
    """Runs dropout at a rate of 0, so that results can be compared."""

    def __init__(self, modules: Collection[nn.Module], gate: nn.Module | None) -> None:
        super().__init__()
        self._modules, self._gate, self._thread = set(map(id, modules)), gate, threading.get_ident()
        self._made, self._keys = Marks[bool](), Marks[bool]()
        self._depth = 0  # This counts the modules that are running.
        self.derived = Marks[Source]()  # This memory holds values that depend on the samples.
        self.draws: list[dict[str, Any]] = []  # These are the rate and the axes of each call of ours that would drop.
        self.operators: set[str] = set()
        self.draws_outside_modules = self.has_narrow_floats = False

    def _enter(self, module: nn.Module, *rest: object) -> None:
        if threading.get_ident() == self._thread:
            if has_own_hooks(module) or is_compiled_module(module):
                raise Refusal(HOOKS if has_own_hooks(module) else COMPILED)
            if mixes_samples(module):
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

    def _check(self, call: Call, sources: list[Source]) -> None:
        if "c10d" in call.func.namespace:
            raise Refusal("it talks to other processes")
        if not all(map(self._made.of, call.written())):
            raise Refusal(BATCH_NORM if "batch_norm" in call.name else "it changes its input or a buffer in place")
        if call.name in _READING_VALUES:
            raise Refusal("its course depends on a tensor's values")
        is_pointwise = call.func.is_view or torch.Tag.pointwise in call.func.tags or call.name in _KEEPING_PLACES
        if not sources or is_pointwise or in_backward():
            return
        # Integers cannot be NaN, so a trial would not see samples meet through them.
        if "decisions" in sources:
            raise Refusal("its data decides an index or a count, as in routing to experts")
        axes = call.arguments.get("dim")
        if call.name in _ALONG_AXES and "integers" in sources and (not axes or 0 in leaves_of(axes)):
            raise Refusal(MIXES)

    def _without_drawing(self, call: Call, is_drawing: bool) -> dict[str, Any]:
        """Returns the arguments to change so that the call draws nothing."""
        arguments = call.arguments
        if call.func.namespace == "maskless" and arguments.get("p"):
            self.draws.append({name: arguments.get(name, ()) for name in ("p", "shared_axes")})
            if not self._keys.of(arguments["rng"]):
                raise Refusal("it drops with a key or ids of its own")
            return {"p": 0.0}
        rate = "p" if call.name == "native_dropout" else "dropout_p"  # On a GPU, `patch` leaves attention to torch.
        if is_drawing and rate not in arguments:
            raise Refusal(f"it draws random numbers with {call.name}")
        return {rate: 0.0} if arguments.get(rate) else {}

    def run(self, call: Call) -> object:
        arguments, drawn = call.arguments, call.drawn()
        self._check(call, sources := list(filter(None, map(self.derived.of, call.read()))))
        if drawn and drawn.kind == FRESH_KEY and arguments.get("generator") is None:
            self.draws_outside_modules |= not self._depth
            self._keys.put(key := torch.zeros(arguments["size"], dtype=torch.int64, device=arguments["device"]), True)
            return key
        changed = self._without_drawing(call, drawn is not None and not drawn.is_ours)
        if call.name == "_to_copy" and not (arguments["dtype"] or arguments["self"].dtype).is_floating_point:
            changed["self"] = arguments["self"].nan_to_num()  # An index made of NaN would stop a GPU for good.
        out, given = call.run(**changed), Marks[bool]()
        given.put(list(arguments.values()), True)
        for tensor in tensors_of(out):
            self._made.put([] if given.of(tensor) else tensor, True)
            self.derived.put(tensor if sources else [], _source_of(tensor, sources))
            self.has_narrow_floats |= tensor.dtype in _NARROW
        self.operators.update([] if call.func.is_view else [call.name])
        return out


def _source_of(result: Tensor, sources: list[Source]) -> Source:
    if "floats" in sources:
        return "floats" if result.is_floating_point() else "decisions"
    return "decisions" if "decisions" in sources else "integers"
