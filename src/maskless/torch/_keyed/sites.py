"""Gives a draw that has no `rng` the key of its site, while a keyed pass runs or is recomputed."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from maskless._core.mask import EVERYWHERE, Draw, Where, signed
from maskless._front.samples import key_table
from maskless.torch._internals import is_vmapping, runs_while_tracing
from maskless.torch._keyed import passes, recall
from maskless.torch._keyed.passes import PASSES
from maskless.torch._keyed.placing import (
    NO_SAMPLES,
    Dropped,
    Placing,
    Seat,
    has_other_tokens,
    has_tokens,
    placing_of,
    seat_of,
    table_of,
    table_shape,
    where_of,
)
from maskless.torch._keyed.recall import NO_MODULE, OTHER_MODULE, Request, site_label
from maskless.torch._keyed.records import TRACED, KeyedBlock, LeftToTorchError, Site
from maskless.torch._probe.generators import CPU
from maskless.torch._runtime.ambient import KeptRows, run_with, running
from maskless.torch._runtime.keys import BySample, Chosen, KeyedIds, draw_key, is_capturing, key_tensor
from maskless.torch._runtime.schemas import LIBRARY

MARK_ATTRIBUTE = "_maskless_site"
_OCCURRENCES = itertools.count()
_CAPTURED = (
    "a CUDA graph must not be captured inside keyed, since each replay would repeat this block's masks. Capture it "
    "outside the block, or give each call its key and its samples as tensors on the GPU"
)
_OTHER_TOKENS = (
    "the positions have padding on the left, and its shape {} has other tokens, as in generate. Generate from prompts "
    "of one length without padding, or leave out positions, and the masks then depend on the padding"
)


class Mark(NamedTuple):
    """Marks a keyed module for compiled code. Its id is in a tensor, so that layers can share one compiled graph."""

    module: Tensor
    axis: int
    may_fold: bool
    model: int  # This is a key of `TRACED`. It is 0 if no extent is needed, so that models can share a graph too.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the module has another id."""
        return tuple, ()


def is_keying() -> bool:
    return recall.IS_KEYING if is_dynamo_compiling() else bool(PASSES) and recall.is_keying()


def is_keyed_here(device: torch.device) -> bool:
    """Tells whether the running module is one of a keyed model's."""
    if not is_keying():
        return False
    module = running.now.module
    return _has_mark(module) if is_dynamo_compiling() else recall.name_of(_id_of(module), device) is not None


def follows_rows() -> bool:
    return recall.FOLLOWS_ROWS if is_dynamo_compiling() else recall.follows_rows()


def _has_mark(module: nn.Module | None) -> bool:
    return len(getattr(module, MARK_ATTRIBUTE, ())) > 0


def _id_of(module: nn.Module | None) -> int:
    return NO_MODULE if module is None else id(module)


def refuse(reason: str, cure: str) -> None:
    """Raises if the running module is keyed. Call this before torch draws a mask in our place."""
    if is_keyed_here(CPU):
        name = "a compiled module" if is_dynamo_compiling() else recall.name_of(_id_of(running.now.module), CPU)
        raise LeftToTorchError(
            f"keyed cannot choose the mask of {site_label(name or '')}, which is left to torch: {reason}. {cure}"
        )


def _seat_in(site: Site, dropped: Dropped, has_ids: bool, where: Where = EVERYWHERE) -> Seat:
    lying = (NO_SAMPLES, *site.member[2:]) if has_ids else site.member[1:]
    try:
        return seat_of(dropped, where, lying, site.batch)
    except ValueError as error:
        raise _misfit(site, error) from None


def _fits(dropped: Dropped, has_ids: bool, site: Site) -> bool:
    try:
        _seat_in(site, dropped, has_ids)
    except MisfitError:
        return False
    return True


class MisfitError(ValueError):
    """Says that a site's tensor does not have the batch where `keyed` was told."""

    site_name = ""


def _misfit(site: Site, reason: ValueError) -> MisfitError:
    error = MisfitError(f"{site_label(site.member.name)} does not fit the ids: {reason}")
    error.site_name = site.member.name
    return error


def _key_of(site: Site, block: KeyedBlock | None, dropped: Dropped, seat: Seat) -> tuple[int, int] | KeyedIds:
    assert site.key is not None
    if block and block.log is not None:
        block.log[site.module, block.counts[site.module] - 1] = dropped
    if (placing := seat.placing).axis < 0 or site.batch is None:
        return site.key
    if block and site.batch.extent.tokens:
        kind, extent = (site.module, len(dropped.shape)), site.batch.extent
        is_at_risk = site.batch.is_padded_on_the_left and site.member.token_axes is None  # Probing would have known.
        if is_at_risk and has_other_tokens(dropped, placing, extent, block.with_tokens.get(kind)):
            raise _misfit(site, ValueError(_OTHER_TOKENS.format(tuple(dropped.shape))))
        if has_tokens(placing):
            block.with_tokens.setdefault(kind, placing.token_axis)
        elif len(dropped.shape) > 2 and not dropped.shared_axes:
            block.tokenless_shape = tuple(dropped.shape)
    make = functools.partial(table_of, dropped, placing, site.batch, site.key[0], site.member.is_by_view)
    keep_alive = block.tables.append if block else lambda table: None
    return KeyedIds(site.key[1], make, seat.table_identity, site.batch.tables, keep_alive)


def dropped_here(shape: Sequence[int], draw: Draw, inner_axes: int) -> Dropped:
    return Dropped(tuple(shape), draw.where.shared_axes, inner_axes, inner_axes == 2 or running.now.heads > 0)


def placed(shape: Sequence[int], device: torch.device, draw: Draw, rng: Any, inner_axes: int = 0) -> tuple[Draw, Any]:
    """Returns the draw and the `rng` to go on with. A call that has ids of its own keeps them."""
    has_ids, module = type(rng) is BySample, running.now.module
    if (rng.rng if has_ids else rng) is not None:
        return draw, rng
    find = _traced_key if is_dynamo_compiling() else _eager_key
    where, key = find(module, dropped_here(shape, draw, inner_axes), device, draw.where, has_ids)
    if key is None:
        return draw, rng
    return Draw(None, draw.p, draw.scale, where), BySample(Chosen(key), rng.ids) if has_ids else Chosen(key)


def _eager_key(
    module: nn.Module | None, dropped: Dropped, device: torch.device, where: Where, has_ids: bool
) -> tuple[Where, tuple[int, int] | KeyedIds | Tensor | None]:
    site = recall.next_site(Request(_id_of(module), device, functools.partial(_fits, dropped, has_ids)))
    if site.key is None:
        return where, None
    block, seed = passes.block_of(site.module), None
    if is_vmapping() and (seed := block.mapped_seed if block else None) is None:
        raise RuntimeError(f"keyed cannot choose the mask of {site_label(site.member.name)} under vmap")
    if device != CPU and is_capturing():
        raise RuntimeError(_CAPTURED)
    seat = _seat_in(site, dropped, has_ids, where)
    key = _key_of(site, block, dropped, seat)
    return seat.where, key if seed is None else _with_seed(key, seed)


def _with_seed(key: tuple[int, int] | KeyedIds, seed: Tensor) -> Tensor:
    table = key.on_host() if isinstance(key, KeyedIds) else torch.tensor(list(map(signed, key)), device=CPU)
    return torch.cat([seed.expand(*table.shape[:-1], 1), table[..., 1:]], -1)


@runs_while_tracing
def _occurrence() -> int:
    """Returns a new number for each traced call, since a compiler merges calls with equal arguments."""
    return next(_OCCURRENCES)


def _traced_key(
    module: nn.Module | None, dropped: Dropped, device: torch.device, where: Where, has_ids: bool
) -> tuple[Where, Tensor]:
    if _has_mark(module):
        mark, axis, may_fold, model = getattr(module, MARK_ATTRIBUTE)
        placing = placing_of(
            dropped, NO_SAMPLES if has_ids else axis, may_fold, TRACED[model].read() if model else None
        )
    else:
        mark, axis = torch.full((), NO_MODULE if module is None else OTHER_MODULE, device=CPU), NO_SAMPLES
        placing = Placing(NO_SAMPLES)
    shape, shared_axes = list(dropped.shape), list(dropped.shared_axes)
    subset = running.now.traced_rows or ()
    key = torch.ops.maskless.site_key(
        mark, device, axis, list(map(int, placing)), shape, shared_axes, *dropped[2:], _occurrence(), *subset
    )
    return where_of(dropped, placing, where), key


def _kept_rows(rows: Tensor | None = None, batch: int = 0) -> KeptRows | None:
    return running.now.rows if rows is None else KeptRows(batch, np.array(rows.tolist()), {})


def _site_key(mark: Tensor, device: torch.device, axis: int, traced: list[Any], *rest: Any) -> Tensor | None:
    module, placing, dropped = int(mark), Placing(*traced), Dropped(tuple(rest[0]), tuple(rest[1]), *rest[2:4])
    has_ids = placing.axis == NO_SAMPLES

    def fits(site: Site) -> bool:
        return site.member.axis == axis and _fits(dropped, has_ids, site)

    if device != CPU and is_capturing():
        raise RuntimeError(_CAPTURED)
    rows = _kept_rows(*rest[5:])
    site = run_with("rows", rows, recall.next_site, Request(module, device, fits, axis, True))
    block = passes.block_of(module)
    passes.note_compiled_site(module)
    if site.key is None:  # It may have been keyed earlier, and now run in another model's block.
        return key_tensor(_unkeyed(draw_key(None, mark, plain=True), table_shape(dropped, placing)), CPU)
    seat = _seat_in(site, dropped, has_ids) if site.member.axis == axis else None
    if seat is not None and seat.placing == placing:
        return key_tensor(draw_key(Chosen(_key_of(site, block, dropped, seat)), mark, plain=False), CPU)
    if block:
        raise _misfit(site, ValueError("compiled code goes by lengths, which fit only by chance. Run it eagerly"))
    raise RuntimeError(
        f"{site_label(site.member.name)} is recomputed in compiled code that was not traced for its keyed pass"
    )


def _unkeyed(key: tuple[int, int], shape: Sequence[int]) -> tuple[int, int] | Tensor:
    """Returns the key as a table of this shape, in which each entry has an id of its own."""
    if len(shape) == 1:
        return key
    table = key_table(key, np.arange(math.prod(shape[:-1])))
    return torch.from_numpy(np.pad(table, ((0, 0), (0, shape[-1] - table.shape[1]))).reshape(shape))


def _empty_site_key(mark: Tensor, device: torch.device, axis: int, traced: list[Any], *rest: Any) -> Tensor:
    return mark.new_empty(table_shape(Dropped(*rest[:4]), Placing(*traced)))


# The tag makes a compiled checkpoint restore the generator, and with it the cursor, when it calls this again.
# Torch restores the generator of the result's device, so the key stays on the CPU until its dropout takes it.
LIBRARY.define(
    "site_key(Tensor mark, Device device, int axis, int[] placing, SymInt[] shape, int[] shared_axes, int inner_axes, "
    "bool is_attention, int occurrence, Tensor? rows=None, SymInt batch=0) -> Tensor",
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe),
)
LIBRARY.impl("site_key", _site_key, "CompositeExplicitAutograd")
torch.library.register_fake("maskless::site_key", _empty_site_key, lib=LIBRARY)
