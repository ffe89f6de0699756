"""Cuts attention into work items, each some queries of one head, and sizes a thread's scratch memory.

Items that add to the same gradient take turns in a fixed order, so results do not depend on the thread count.
"""

import itertools
import math
from typing import Generic, NamedTuple, TypeVar

from maskless._core.layout import Axis
from maskless._core.mask import Ints
from maskless._cpu.codegen.compile import Program
from maskless._cpu.codegen.memory import Access
from maskless._cpu.runtime.launch import Word, make_binder
from maskless._cpu.runtime.tiling import loop_table
from maskless._ops.attention import AttentionBackward, dmask_kind, head_loops
from maskless._ops.problem import Binder, Problem
from maskless._ops.signature import Form

UNIT = 32  # Ranges of keys start at multiples of this, which is a multiple of every target's vectors and panels.
_BLOCK = 64  # A block has this many queries. 32 and 128 were no faster while the keys stay in cache.
_STREAMED_BLOCK, _MOST_SCORES = 128, 1 << 20
_RESIDENT_BYTES = 1 << 20  # A head's keys beyond this size are read a chunk at a time, for each block of queries.
_CHUNK = 256
_ANY_SUMS = 1 << 21  # Sums of shared keys' gradients may take this many bytes, however few the queries.
_FEW_QUERIES_SCRATCH = 1 << 24  # Few queries' threads may take this many bytes together, however few the keys' heads.
_ITEMS_WANTED, _LEAST_ITEM_BLOCKS = 64, 4  # Copying a head's keys and values takes 2% of the time of four blocks.
_ONE_THREAD = 1 << 17  # This many multiplications take about as long as waking the other threads.
_PRODUCTS_FOR_AN_ELEMENT = 8  # This many take about as long as an element of plain dropout.
# For the key's and the mask's gradient, an item counts the part that it adds to and the items that do so before it.
COUNTS = ("index", "entry", "first_query", "dkey_part", "dkey_turn", "dmask_part", "dmask_turn")
_Part = TypeVar("_Part")


class AttentionOptions(NamedTuple):
    operands: tuple[tuple[str, Access], ...]
    form: Form
    drawn: bool
    table_width: int  # This is the width of a table of keys.
    is_double: bool
    streams: bool
    shares_dkey: bool
    dmask: str  # This is "rows", or "one row" for all queries. It is "" if the gradient is absent or 0.


class Scratch(NamedTuple, Generic[_Part]):
    """Holds a thread's buffers: their sizes on the host, and matrices in the kernel."""

    queries: _Part
    upstream: _Part
    results: _Part
    scores: _Part
    dscores: _Part
    key_panels: _Part
    value_panels: _Part
    rows: _Part
    dkey: _Part
    dvalue: _Part
    powers: _Part
    dmask: _Part


class AttentionCut(NamedTuple, Generic[Word]):
    queries: Word
    keys: Word
    key_width: Word
    value_width: Word
    block: Word
    item_queries: Word
    chunk: Word  # Scratch memory holds this many keys.
    narrow_step: Word
    wide_step: Word
    loops: Word
    dkey_turns: Word
    dkey_slots: Word  # The parts take these in turn. Each has room for 16-bit gradients' sums, if there are any.
    dkey_counters: Word  # Each slot has one counter for each chunk.
    dmask_counters: Word  # Each part has one counter for each block.
    dmask_counters_at: Word  # This is an offset into the shared scratch memory.
    sums_at: Word  # The 16-bit gradients of a shared key and value are summed at this offset.
    offsets: Scratch[Word]
    row_steps: dict[str, Word]
    column_steps: dict[str, Word]


def _round_up(count: int, unit: int = UNIT) -> int:
    return count + -count % unit


def _access(problem: Problem, name: str) -> Access:
    layout = problem.layouts[name]
    is_single = layout.shape[-1:] == (1,) and not problem.roles[name].broadcasts
    return Access(layout.dtype) if is_single else Access.of(layout.dtype, problem.strides(name)[-1])


def _with_turns(loops: list[Axis], shares: list[bool]) -> tuple[list[Axis], int, int]:
    """Give the loops the steps of a part and of a turn, and count both."""
    parts, turns, stepped = 1, 1, []
    for axis, is_shared in zip(reversed(loops), reversed(shares), strict=True):
        stepped.append(Axis(axis.size, (*axis.steps, *((0, turns) if is_shared else (parts, 0)))))
        parts, turns = (parts, turns * axis.size) if is_shared else (parts * axis.size, turns)
    return stepped[::-1], parts, turns


def _blocks(problem: Problem, streams: bool) -> tuple[int, int, int]:
    """Choose the queries of a block and of an item, and the keys that scratch memory holds."""
    *leading, queries, keys = problem.shape
    if streams:
        block = item_queries = min(max(UNIT, _MOST_SCORES // keys // 8 * 8), _STREAMED_BLOCK)
    else:
        even_share = _round_up(queries * math.prod(leading) // _ITEMS_WANTED, _BLOCK)
        block, item_queries = _BLOCK, max(_LEAST_ITEM_BLOCKS * _BLOCK, even_share)
    return min(block, _round_up(max(1, queries), 8)), item_queries, _CHUNK if streams else _round_up(max(1, keys))


def _item_loops(problem: Problem, strides: dict[str, Ints], item_queries: int) -> tuple[list[Axis], int, int, int]:
    """Give the loops over all items, the parts and turns of the key's gradient, and the parts of the mask's."""
    # The items of a part of the key's gradient come one after another, so a part can wait for an earlier one's slot.
    heads = itertools.chain(*head_loops(problem, strides, "dkey" if "dkey" in strides else ""))
    loops = [Axis(axis.size, (*axis.steps, 0)) for axis in heads]
    loops.append(Axis(max(1, -(-problem.shape[-2] // item_queries)), (0,) * len(strides) + (item_queries,)))

    def shares(name: str) -> list[bool]:
        is_summed = name in problem.layouts and 0 not in problem.shape[:-2]
        return [is_summed and not axis.steps[list(strides).index(name)] for axis in loops]

    loops, dkey_parts, dkey_turns = _with_turns(loops, shares("dkey"))
    *by_head, by_item = shares("dmask")  # If the gradient has rows, each item of a head adds to different ones.
    loops, dmask_parts, _ = _with_turns(loops, [*by_head, by_item and dmask_kind(problem) != "rows"])
    return loops, dkey_parts, dkey_turns, dmask_parts


def attention_binder(problem: Problem, program: Program[AttentionOptions]) -> Binder:
    (queries, keys), layouts, itemsize = problem.shape[-2:], problem.layouts, 8 if problem.is_double else 4
    key_width, value_width, dmask = layouts["key"].shape[-1], layouts["value"].shape[-1], dmask_kind(problem)
    strides = {name: problem.strides(name) for name in layouts}
    strides |= {"index": problem.index_steps, "entry": problem.key_steps}
    # The 64 extra bytes keep a matrix's rows from competing for the same cache sets.
    narrow_step, wide_step = (_round_up(size) * itemsize + 64 for size in (max(key_width, value_width), keys))
    streams = keys * narrow_step > _RESIDENT_BYTES
    block, item_queries, chunk = _blocks(problem, streams)
    loops, dkey_parts, dkey_turns, dmask_parts = _item_loops(problem, strides, item_queries)
    by_query, by_key, scores = block * narrow_step, chunk * narrow_step, block * wide_step
    sizes = Scratch(*[by_query] * 3, *[scores] * 2, *[by_key] * 5, *[wide_step] * 2)
    if problem.form.signature is not AttentionBackward:
        sizes = sizes._replace(upstream=0, dscores=0, value_panels=0, dkey=0, dvalue=0, dmask=0)
    dkey_counters, dmask_counters = max(1, -(-keys // chunk)), -(-item_queries // block) if dmask == "rows" else 1
    has_sums = dkey_turns > 1 and min(layouts["dkey"].itemsize, layouts["dvalue"].itemsize) < itemsize
    slot_bytes = keys * (key_width + value_width) * itemsize if has_sums else 0
    # With few queries, sums for every part would take twice as much as the inputs.
    room = max(_ANY_SUMS, 4 * layouts["query"].span()[1])
    dkey_slots = max(1, min(dkey_parts, room // slot_bytes) if slot_bytes else dkey_parts)
    dmask_counters_at = 8 * dkey_slots * dkey_counters if dkey_turns > 1 else 0
    sums_at = _round_up(dmask_counters_at + (8 * dmask_parts * dmask_counters if dmask else 0), 64)
    cut = AttentionCut(
        queries=queries,
        keys=keys,
        key_width=key_width,
        value_width=value_width,
        block=block,
        item_queries=item_queries,
        chunk=chunk,
        narrow_step=narrow_step,
        wide_step=wide_step,
        loops=len(loops),
        dkey_turns=dkey_turns,
        dkey_slots=dkey_slots,
        dkey_counters=dkey_counters,
        dmask_counters=dmask_counters,
        dmask_counters_at=dmask_counters_at,
        sums_at=sums_at,
        offsets=Scratch(*itertools.accumulate(sizes[:-1], initial=0)),
        row_steps={name: steps[-2] for name, steps in strides.items()},
        column_steps={name: steps[-1] for name, steps in strides.items()},
    )
    operands = tuple((name, _access(problem, name)) for name in layouts)
    options = AttentionOptions(
        operands, problem.form, problem.drawn, problem.key_width, problem.is_double, streams, dkey_turns > 1, dmask
    )
    shared_bytes = sums_at + dkey_slots * slot_bytes
    # Scratch memory may take as much as the operands do, or what any machine can spare.
    spare = max(1 << 28, sum(layout.span()[1] for layout in layouts.values()))
    if streams and queries < _BLOCK:
        # Each thread's scores rival a head of keys in size, so a thread for each head of queries outgrows the inputs.
        spare = min(spare, max(_FEW_QUERIES_SCRATCH, math.prod(layouts["key"].shape[:-2]) * sum(sizes)))
    is_tiny = math.prod(problem.shape) * (key_width + value_width) <= _ONE_THREAD
    items, most_threads = math.prod(axis.size for axis in loops), 1 if is_tiny else max(2, spare // sum(sizes))
    table, score_cost = loop_table(loops), 1 + (key_width + value_width) // _PRODUCTS_FOR_AN_ELEMENT
    return make_binder(problem, program, options, items, cut, table, shared_bytes, sum(sizes), most_threads, score_cost)
