"""Gives a draw that has no `rng` the key of its site, while a keyed pass runs or is recomputed."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from maskless._core.mask import Draw, Where
from maskless._core.warning import MasklessWarning
from maskless._front.samples import padded_where, sample_where
from maskless.torch._internals import is_vmapping, runs_while_tracing
from maskless.torch._keyed import generators, passes
from maskless.torch._keyed.generators import CPU
from maskless.torch._keyed.passes import (
    NO_MODULE,
    NO_SAMPLES,
    OTHER_MODULE,
    PASSES,
    UNBATCHED,
    Request,
    Site,
    site_label,
)
from maskless.torch._runtime.ambient import running
from maskless.torch._runtime.keys import BySample, Chosen, KeyedIds, draw_key, key_tensor
from maskless.torch._runtime.schemas import LIBRARY

MARK_ATTRIBUTE = "_maskless_site"
_OCCURRENCES = itertools.count()
_CAPTURED = (
    "a CUDA graph that is captured inside keyed repeats this block's masks on every replay, whatever the key then"
)


class Mark(NamedTuple):
    """Marks a keyed module for compiled code. Its id is in a tensor, so that layers can share one compiled graph."""

    module: Tensor
    axis: int

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the module has another id."""
        return tuple, ()


def is_keying() -> bool:
    return passes.IS_KEYING if is_dynamo_compiling() else bool(PASSES) and passes.is_keying()


def is_keyed_here(device: torch.device) -> bool:
    """Tells whether the running module is one of a keyed model's."""
    if not is_keying():
        return False
    module = running.now.module
    return _has_mark(module) if is_dynamo_compiling() else passes.name_of(_id_of(module), device) is not None


follows_rows = passes.follows_rows


def _has_mark(module: nn.Module | None) -> bool:
    return len(getattr(module, MARK_ATTRIBUTE, ())) > 0


def _id_of(module: nn.Module | None) -> int:
    return NO_MODULE if module is None else id(module)


def refuse(reason: str, cure: str) -> None:
    """Raises if the running module is keyed. Call this before torch draws a mask in our place."""
    if is_keyed_here(CPU):
        name = "a compiled module" if is_dynamo_compiling() else passes.name_of(_id_of(running.now.module), CPU)
        raise RuntimeError(
            f"keyed cannot choose the mask of {site_label(name or '')}, which is left to torch: {reason}. {cure}"
        )


def _axis_of(axis: int, where: Where, inner_axes: int) -> int:
    if axis < 0:
        return axis
    if inner_axes == 2 or running.now.heads:  # Attention weights have the batch first in every layout.
        return 0
    return UNBATCHED if axis in where.shared_axes else axis


def _where_of(shape: Sequence[int], where: Where, axis: int, inner_axes: int, count: int | None = None) -> Where:
    if axis == NO_SAMPLES:
        return where
    if axis == UNBATCHED:
        return padded_where(shape, where, len(shape))
    own_count = shape[axis] if axis < len(shape) else 0
    return sample_where(shape, where, own_count if count is None else count, axis, inner_axes)


def _misfit(site: Site, reason: object) -> ValueError:
    return ValueError(
        f"{site_label(site.name)} does not fit the ids: {reason}. If it has no batch axis, list it in unbatched. "
        "A model that folds the batch and another axis into one can be keyed only without ids. Each micro-batch "
        "on each rank then needs a key of its own, such as Key(seed, (step * micro_steps + micro_step) * ranks + "
        "rank), or they will all get the same masks"
    )


def _key_of(site: Site, axis: int) -> tuple[int, int] | KeyedIds:
    assert site.key is not None
    if axis < 0 or site.ids is None:
        return site.key
    return KeyedIds(site.key, site.ids, axis, {} if site.tables is None else site.tables)


def placed(shape: Sequence[int], device: torch.device, draw: Draw, rng: Any, inner_axes: int = 0) -> tuple[Draw, Any]:
    """Returns the draw and the `rng` to go on with. A call that has ids of its own keeps them."""
    has_ids, module = type(rng) is BySample, running.now.module
    if (rng.rng if has_ids else rng) is not None:
        return draw, rng
    find = _traced_key if is_dynamo_compiling() else _eager_key
    where, key = find(module, shape, device, draw.where, inner_axes, has_ids)
    if key is None:
        return draw, rng
    return Draw(None, draw.p, draw.scale, where), BySample(Chosen(key), rng.ids) if has_ids else Chosen(key)


def _eager_key(
    module: nn.Module | None, shape: Sequence[int], device: torch.device, where: Where, inner_axes: int, has_ids: bool
) -> tuple[Where, tuple[int, int] | KeyedIds | None]:
    def axis_for(site: Site) -> int:
        return NO_SAMPLES if has_ids else _axis_of(site.axis, where, inner_axes)

    def fits(site: Site) -> bool:
        axis = axis_for(site)
        return axis < 0 or site.ids is None or tuple(shape[axis : axis + 1]) == (len(site.ids),)

    site = passes.next_site(Request(_id_of(module), device, fits))
    if site.key is None:
        return where, None
    if is_vmapping():
        raise RuntimeError(f"keyed cannot choose the mask of {site_label(site.name)} under vmap")
    if device.type == "cuda" and generators.is_capturing():
        warnings.warn(_CAPTURED, MasklessWarning, stacklevel=1)
    axis = axis_for(site)
    try:
        return _where_of(shape, where, axis, inner_axes, 0 if site.ids is None else len(site.ids)), _key_of(site, axis)
    except ValueError as error:
        raise _misfit(site, error) from None


@runs_while_tracing
def _occurrence() -> int:
    """Returns a new number for each traced call, since a compiler merges calls with equal arguments."""
    return next(_OCCURRENCES)


def _traced_key(
    module: nn.Module | None, shape: Sequence[int], device: torch.device, where: Where, inner_axes: int, has_ids: bool
) -> tuple[Where, Tensor]:
    if _has_mark(module):
        mark, given_axis = getattr(module, MARK_ATTRIBUTE)
    else:
        mark, given_axis = torch.full((), NO_MODULE if module is None else OTHER_MODULE, device=CPU), NO_SAMPLES
    axis = NO_SAMPLES if has_ids else _axis_of(given_axis, where, inner_axes)
    where, count = _where_of(shape, where, axis, inner_axes), shape[axis] if axis >= 0 else 0
    return where, torch.ops.maskless.site_key(mark, device, given_axis, axis, count, _occurrence())


def _site_key(
    mark: Tensor, device: torch.device, given_axis: int, axis: int, count: int, occurrence: int
) -> Tensor | None:
    module = int(mark)

    def fits(site: Site) -> bool:
        return site.axis == given_axis and (axis < 0 or site.ids is None or len(site.ids) == count)

    site = passes.next_site(Request(module, device, fits, given_axis))
    if site.key is None:  # It may have been keyed earlier, and now run in another model's block.
        site = site._replace(key=draw_key(None, mark, plain=True), ids=np.arange(count))
    for block in passes.blocks_of(module):
        block.has_compiled_sites = True
    if site.axis != given_axis:
        raise RuntimeError(
            f"{site_label(site.name)} is recomputed in compiled code that was not traced for its keyed pass"
        )
    if site.ids is not None and not fits(site):
        raise _misfit(site, f"there are {len(site.ids)}, and axis {axis} has {count} entries")
    like = mark.new_empty(0, device=_key_device(device))
    return key_tensor(draw_key(Chosen(_key_of(site, axis)), like, plain=False), like.device)


def _key_device(device: torch.device) -> torch.device:
    return device if device.type == "cuda" else CPU


def _empty_site_key(
    mark: Tensor, device: torch.device, given_axis: int, axis: int, count: int, occurrence: int
) -> Tensor:
    return mark.new_empty((2,) if axis < 0 else (*(1,) * axis, count, 3), device=_key_device(device))


# The tag makes a compiled checkpoint restore the generator, and with it the cursor, when it calls this again.
LIBRARY.define(
    "site_key(Tensor mark, Device device, int given_axis, int axis, SymInt count, int occurrence) -> Tensor",
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe),
)
LIBRARY.impl("site_key", _site_key, "CompositeExplicitAutograd")
torch.library.register_fake("maskless::site_key", _empty_site_key, lib=LIBRARY)
