"""Cuts attention into work items, each some queries of one head, and sizes a thread's scratch memory.

Items that add to the same gradient take turns in a fixed order, so results do not depend on the thread count.
"""

import itertools
import math
from typing import Generic, NamedTuple, TypeVar

from maskless._core.layout import Axis
from maskless._cpu.codegen.memory import Access
from maskless._cpu.runtime.launch import Word
from maskless._ops.attention import AttentionBackward, head_loops
from maskless._ops.problem import Problem
from maskless._ops.signature import Form

UNIT = 32  # keys. Ranges of them start at multiples of this, which is one of every target's vectors and panels
_BLOCK = 64  # queries; 32 and 128 were no faster while the keys stay in cache
_STREAMED_BLOCK, _MOST_SCORES = 128, 1 << 20
_RESIDENT_BYTES = 1 << 20  # of one head's keys. More are streamed: read a chunk at a time, for each block of queries
_CHUNK = 256
_ITEMS_WANTED, _LEAST_ITEM_BLOCKS = 64, 4  # copying a head's keys and values takes 2% of the time of four blocks
_ONE_THREAD = 1 << 17  # multiplications that take about as long as waking the other threads
# For the key's and the mask's gradient: which part of it an item adds to, and how many items do so before it.
COUNTS = ("index", "entry", "first_query", "dkey_part", "dkey_turn", "dmask_part", "dmask_turn")
_Part = TypeVar("_Part")


class Options(NamedTuple):
    operands: tuple[tuple[str, Access], ...]
    form: Form
    drawn: bool
    table_width: int  # of a table of keys
    is_double: bool
    streams: bool
    shares_dkey: bool
    dmask: str  # "rows", or "one row" for all queries; "" without one, or if it is 0


class Scratch(NamedTuple, Generic[_Part]):
    """A thread's buffers: their sizes on the host, and matrices in the kernel."""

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


class Cut(NamedTuple, Generic[Word]):
    queries: Word
    keys: Word
    key_width: Word
    value_width: Word
    block: Word
    item_queries: Word
    chunk: Word  # the keys that scratch memory holds
    narrow_step: Word
    wide_step: Word
    loops: Word
    dkey_turns: Word
    dkey_counters: Word  # for each part: one for each chunk
    dmask_counters: Word  # for each part: one for each block
    dmask_counters_at: Word  # in the shared scratch memory
    sums_at: Word  # of a shared key's and value's gradients that have 16 bits
    offsets: Scratch[Word]
    row_steps: dict[str, Word]
    column_steps: dict[str, Word]


class Work(NamedTuple):
    options: Options
    cut: Cut[int]
    loops: list[Axis]
    shared_bytes: int
    thread_bytes: int
    most_threads: int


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


def cut_up(problem: Problem) -> Work:
    *leading, queries, keys = problem.shape
    layouts, backward, itemsize = (
        problem.layouts,
        problem.form.signature is AttentionBackward,
        8 if problem.is_double else 4,
    )
    key_width, value_width, heads = layouts["key"].shape[-1], layouts["value"].shape[-1], math.prod(leading)
    strides = {name: problem.strides(name) for name in layouts} | {
        "index": problem.index_steps,
        "entry": problem.key_steps,
    }

    # The 64 extra bytes keep a matrix's rows from competing for the same cache sets.
    narrow_step, wide_step = (_round_up(size) * itemsize + 64 for size in (max(key_width, value_width), keys))
    streams = keys * narrow_step > _RESIDENT_BYTES
    if streams:
        block = item_queries = min(max(UNIT, _MOST_SCORES // keys // 8 * 8), _STREAMED_BLOCK)
    else:
        block, item_queries = (
            _BLOCK,
            max(_LEAST_ITEM_BLOCKS * _BLOCK, _round_up(queries * heads // _ITEMS_WANTED, _BLOCK)),
        )
    block, chunk = min(block, _round_up(max(1, queries), 8)), _CHUNK if streams else _round_up(max(1, keys))

    loops = [Axis(axis.size, (*axis.steps, 0)) for axis in head_loops(problem, strides)[0]]
    loops.append(Axis(max(1, -(-queries // item_queries)), (0,) * len(strides) + (item_queries,)))
    counts, dmask = [], ""
    if "dmask" in layouts and queries and strides["dmask"][-1]:  # a row's score gradients sum to 0
        dmask = "rows" if strides["dmask"][-2] else "one row"
    for name in ("dkey", "dmask"):
        shares = [name in layouts and 0 not in leading and not axis.steps[list(strides).index(name)] for axis in loops]
        if name == "dmask" and dmask == "rows":
            shares[-1] = False  # a head's items have other rows of it
        loops, *found = _with_turns(loops, shares)
        counts.append(found)
    (dkey_parts, dkey_turns), (dmask_parts, _) = counts

    by_query, by_key, scores = block * narrow_step, chunk * narrow_step, block * wide_step
    sizes = Scratch(
        **dict.fromkeys(("queries", "upstream", "results"), by_query),
        **dict.fromkeys(("scores", "dscores"), scores),
        **dict.fromkeys(("key_panels", "value_panels", "rows", "dkey", "dvalue"), by_key),
        **dict.fromkeys(("powers", "dmask"), wide_step),
    )
    if not backward:
        sizes = sizes._replace(upstream=0, dscores=0, value_panels=0, dkey=0, dvalue=0, dmask=0)
    dkey_counters, dmask_counters = max(1, -(-keys // chunk)), -(-item_queries // block) if dmask == "rows" else 1
    dmask_counters_at = 8 * dkey_parts * dkey_counters if dkey_turns > 1 else 0
    sums_at = _round_up(dmask_counters_at + (8 * dmask_parts * dmask_counters if dmask else 0), 64)
    has_sums = dkey_turns > 1 and min(layouts["dkey"].itemsize, layouts["dvalue"].itemsize) < itemsize
    cut = Cut(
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
        dkey_counters=dkey_counters,
        dmask_counters=dmask_counters,
        dmask_counters_at=dmask_counters_at,
        sums_at=sums_at,
        offsets=Scratch(*itertools.accumulate(sizes[:-1], initial=0)),
        row_steps={name: steps[-2] for name, steps in strides.items()},
        column_steps={name: steps[-1] for name, steps in strides.items()},
    )
    operands = tuple((name, _access(problem, name)) for name in layouts)
    options = Options(
        operands, problem.form, problem.drawn, problem.key_width, problem.is_double, streams, dkey_turns > 1, dmask
    )
    shared_bytes = sums_at + (dkey_parts * keys * (key_width + value_width) * itemsize if has_sums else 0)
    # Scratch memory may take as much as the operands do, or what any machine can spare.
    spare = max(1 << 28, sum(layout.span()[1] for layout in layouts.values()))
    is_tiny = math.prod(problem.shape) * (key_width + value_width) <= _ONE_THREAD
    return Work(options, cut, loops, shared_bytes, sum(sizes), 1 if is_tiny else max(2, spare // sum(sizes)))
