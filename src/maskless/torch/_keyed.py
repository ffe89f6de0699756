"""`keyed`: masks that depend on a key, a site and a sample's id, and on nothing else."""

import contextlib
import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import jit, nn

from maskless._core.mask import Key, check_int, host_key
from maskless._front.rng import check_rng, key_from
from maskless._front.samples import checked_ids
from maskless.torch._internals import WRAPPED_CHILDREN
from maskless.torch._patch.own_draws import is_unpatched, may_draw_by_itself
from maskless.torch._patch.report import has_recurrent_dropout, scripted_dropout_in
from maskless.torch._runtime import passes
from maskless.torch._runtime.checks import check_model
from maskless.torch._runtime.keys import Samples
from maskless.torch._runtime.passes import NO_SAMPLES, UNBATCHED, label
from maskless.torch._runtime.sites import ATTRIBUTE, Mark


def _named_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """With the names that they have in the model without its wrappers."""
    yield name, module
    is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for own, child in module.named_children():
        is_same = is_wrapper or own in WRAPPED_CHILDREN
        yield from _named_modules(child, name if is_same else f"{name}.{own}" if name else own)


def _unbatched_names(patterns: Any, names: Iterable[str]) -> set[str]:
    if isinstance(patterns, str) or not isinstance(patterns, Sequence | set | frozenset):
        raise TypeError(f"unbatched must be a sequence of names, got {patterns!r}")
    found: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"each entry of unbatched must be a name, got {pattern!r}")
        matches = {name for name in names for each in (pattern, f"*.{pattern}") if fnmatch.fnmatchcase(name, each)}
        if not matches:
            raise ValueError(f"each entry of unbatched must name a module of the model, got {pattern!r}")
        found |= matches
    return found


def _streams() -> list[bytes]:
    """Where torch's generators stand. The CPU's first word is only the seed that it reports."""
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return [bytes(state.tolist()) for state in (torch.get_rng_state()[8:], *on_gpu)]


def _left_to_torch(name: str, module: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"keyed cannot choose the mask of {label(name)} ({type(module).__name__}), which is left to torch. "
        "Call patch(model) first, and see its report"
    )


@contextlib.contextmanager
def _forbidding_draws(name: str, module: nn.Module) -> Iterator[None]:
    before: list[list[bytes]] = []

    def enter(called: nn.Module, *_: Any) -> None:
        if called is module:  # a copy that is made meanwhile has these hooks too
            if module.training and has_recurrent_dropout(module):
                raise _left_to_torch(name, module)
            before.append(_streams())

    def leave(called: nn.Module, *_: Any) -> None:
        if called is module and before.pop() != _streams():
            raise _left_to_torch(name, module)

    with module.register_forward_pre_hook(enter), module.register_forward_hook(leave):
        yield


@contextlib.contextmanager
def _marking(modules: Iterable[nn.Module], block: passes.Block) -> Iterator[None]:
    """Marks that compiled code has read stay, since it reads them again when a checkpoint recomputes."""
    earlier = [(module, vars(module).get(ATTRIBUTE)) for module in modules]
    with torch.inference_mode(False):
        for module, mark in earlier:
            own = mark[0] if mark and int(mark[0]) == id(module) else torch.tensor(id(module), device="cpu")
            vars(module)[ATTRIBUTE] = Mark(own, block.modules[id(module)][1])
    try:
        yield
    finally:
        for module, mark in earlier:
            if mark and (not block.has_compiled_sites or passes.blocks_of(id(module))):
                vars(module)[ATTRIBUTE] = mark
            elif not block.has_compiled_sites:
                del vars(module)[ATTRIBUTE]


@contextlib.contextmanager
def keyed(
    model: nn.Module,
    rng: int | Key | torch.Tensor | torch.Generator | Any,
    samples: Samples | None = None,
    *,
    batch_axis: int = 0,
    unbatched: Sequence[str] = (),
) -> Iterator[None]:
    """Inside, the masks of a patched model depend only on the key, the site and each sample's id. See docs/samples.md.

    Args:
        model: A patched model, which may be compiled or wrapped for DDP or FSDP.
        rng: An int, a `Key`, a key tensor, or a generator from which one key is drawn.
        samples: One integer id in [0, 2**63) for each sample of the batch. Without ids, the key replays a whole pass.
        batch_axis: Where the batch is in what the model drops. Attention weights always have it first.
        unbatched: The modules whose dropout has no batch axis: names, their last parts, or shell patterns.
    """
    check_model(model)
    if rng is None:
        raise TypeError("rng must be an int, a Key, a generator or an int64 tensor, got None")
    check_rng(rng)
    ids, axis = None if samples is None else checked_ids(samples), check_int("batch_axis", batch_axis, 0, 64)
    modules = {id(module): (name, module) for name, module in reversed(list(_named_modules(model)))}
    without_batch = _unbatched_names(unbatched, [name for name, _ in modules.values()])
    for name, module in modules.values():
        if module.training and (scripted_dropout_in(module) or is_unpatched(module)):
            raise _left_to_torch(name, module)
    axes = {
        number: (name, NO_SAMPLES if ids is None else UNBATCHED if name in without_batch else axis)
        for number, (name, _) in modules.items()
    }
    written = [(name, module) for name, module in modules.values() if not isinstance(module, jit.ScriptModule)]
    block = passes.Block(host_key(key_from(rng)), ids, axes)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_marking([module for _, module in written], block))
        stack.enter_context(passes.opened(block))
        for name, module in written:
            if may_draw_by_itself(module):
                stack.enter_context(_forbidding_draws(name, module))
        yield
