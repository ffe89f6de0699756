"""Opens keyed passes, and keeps the record of their draws.

A checkpoint restores the default generator before it recomputes. During a keyed pass, the seed that the CPU's generator
reports is therefore a cursor: it names the pass and its next draw. The generator's stream is not touched.
"""

import contextlib
import itertools
import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from maskless.torch._internals import (
    cpu_generator_state,
    may_be_checkpointed,
    next_node_number,
    running_node_number,
    set_reported_seed,
)
from maskless.torch._keyed.records import KeyedBlock, Site
from maskless.torch._probe import generators
from maskless.torch._probe.restoring import Changes
from maskless.torch._runtime.devices import has_several_gpus

MOST_PASSES = 1024
_DRAW_BITS = 24
_initial_seed = torch.default_generator.initial_seed
# It is random so that no user's seed, or other process's cursor, passes for one of ours.
_FIRST_NUMBER = 2**38 + secrets.randbits(38)


class _Thread:
    """Stands for a thread, since the system gives a new thread the number of one that has ended."""

    passes_disowned = 0
    last_stamped: "tuple[Pass, int] | None" = None  # This is its last recomputed pass, and `_forward_calls` then.


class _OwnThread(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


OWN = _OwnThread()


@dataclass(eq=False)
class Pass:
    """Records the draws of an outermost block. Blocks inside it add to its sites."""

    number: int
    own_seed: int
    opened_in: int | None  # This is the autograd node that was running when the pass was opened.
    thread: _Thread = field(default_factory=lambda: OWN.thread)
    nodes: range = range(0)  # These number the autograd nodes that it made, while they can be no other thread's.
    sites: list[Site] = field(default_factory=list)
    blocks: list[KeyedBlock] = field(default_factory=list)
    has_stamps: bool = False
    gpus: set[torch.device] | None = None  # It draws in checkpoints on these. None means that it is inside one.
    stamps: dict[int, int] = field(default_factory=dict)  # This maps each stamp to its place in `sites`.
    was_seeded: bool = False
    follows_rows: bool = True  # This is false if it is for any block that has been closed.
    forks: set[int] = field(default_factory=set)  # At these places, a restored generator went on with another draw.

    def block_of(self, module: int) -> KeyedBlock | None:
        """Returns the innermost of its open blocks whose model holds this module."""
        for block in reversed(self.blocks):
            if module in block.members:
                return block
        return None


PASSES: dict[int, Pass] = {}  # This keeps the latest by number, as reentrant checkpoints leave no graph to own them.
_OPEN: list[Pass] = []
_SET_ASIDE: list[Pass] = []
OUTLIVED: set[int] = set()  # These cursors were restored after their block, and met by an ordinary draw.
_HOLDER: dict[str, _Thread] = {}  # Unlike a lock, this can be given up twice, as it may be after a Ctrl-C.
_numbers = itertools.count(_FIRST_NUMBER)
_newest = _FIRST_NUMBER - 1


def read_cursor() -> tuple[int, int] | None:
    """Returns the number of a pass and a place in it, unless the generator reports a seed of the user's."""
    cursor = divmod(_initial_seed(), 1 << _DRAW_BITS)
    return cursor if _FIRST_NUMBER <= cursor[0] <= _newest else None


def _users_seed() -> int:
    cursor = read_cursor()
    return torch.initial_seed() if cursor is None else PASSES[cursor[0]].own_seed if cursor[0] in PASSES else 0


def move_cursor(current: Pass, place: int) -> None:
    if read_cursor() is None:  # The user may have seeded the generator since.
        current.own_seed = torch.initial_seed()
    set_reported_seed((current.number << _DRAW_BITS) + place)


def drop_cursor() -> None:
    if read_cursor() is not None:
        OUTLIVED.add(torch.initial_seed())
        set_reported_seed(_users_seed())


def is_undisturbed() -> bool:
    """Tells whether a pass is open whose generator was neither seeded nor given a state from before the block."""
    live, cursor = live_pass(), read_cursor()
    return live is not None and cursor is not None and cursor[0] == live.number and not live.was_seeded


def _hold(changes: Changes) -> None:
    thread = OWN.thread
    if _HOLDER.get("thread") is not thread:
        changes.append(lambda: _HOLDER.get("thread") is thread and _HOLDER.clear())  # type: ignore[func-returns-value]
    if _HOLDER.setdefault("thread", thread) is not thread:
        raise RuntimeError("keyed is open on another thread. Its checkpoints and ours would share torch's generator")


@contextlib.contextmanager
def opened(block: KeyedBlock) -> Iterator[None]:
    live, in_backward = live_pass(), running_node_number() is not None
    with Changes() as changes:
        if not in_backward:  # A device's thread runs backward for a thread that is waiting, perhaps inside a block.
            _hold(changes)
        with contextlib.nullcontext(live) if live else _new_pass() as current:
            move_cursor(current, len(current.sites))
            current.blocks.append(block)
            try:
                yield
            finally:
                current.blocks.remove(block)
                current.follows_rows &= block.follows_rows
                block.tables.clear()


@contextlib.contextmanager
def _new_pass() -> Iterator[Pass]:
    global _newest
    current, first_node = Pass(next(_numbers), _users_seed(), running_node_number()), next_node_number()
    _newest = max(_newest, current.number)
    if current.opened_in is None:
        current.nodes = range(first_node, 2**63)
        # A block inside a checkpoint is opened again, and makes its keys anew.
        if not may_be_checkpointed():
            current.has_stamps, current.gpus = has_several_gpus(), set()
    PASSES[current.number] = current
    _OPEN.append(current)
    try:
        yield current
    finally:
        _OPEN[:] = [each for each in _OPEN if each is not current]
        current.nodes = current.nodes[: next_node_number() - first_node]
        if read_cursor() is not None:
            set_reported_seed(current.own_seed)
        if len(PASSES) > MOST_PASSES:
            del PASSES[next(iter(PASSES))]


def set_aside(changes: Changes) -> None:
    """Until this is undone, blocks make passes of their own, which are then forgotten. The open pass notices none."""
    _hold(changes)
    outer, earlier, seed, newest = list(_OPEN), list(_SET_ASIDE), torch.initial_seed(), _newest

    def resume() -> None:
        _OPEN[:], _SET_ASIDE[:] = outer, earlier
        set_reported_seed(seed)
        for number in [number for number in PASSES if number > newest]:
            del PASSES[number]

    changes.append(resume)
    set_reported_seed(_users_seed())
    _OPEN[:], _SET_ASIDE[:] = [], earlier + outer


def set_stream(state: torch.Tensor) -> None:
    """Gives the CPU's generator this state, but keeps the cursor. No watch takes the change for a draw."""
    cursor, before = torch.initial_seed(), cpu_generator_state()
    torch.default_generator.set_state(state)
    set_reported_seed(cursor)
    note_move(generators.CPU, before, cpu_generator_state())


def note_move(device: torch.device, before: bytes, after: bytes) -> None:
    for block in (block for each in (*_OPEN, *_SET_ASIDE) for block in each.blocks):
        if block.states.get(device) == before:
            block.states[device] = after


def live_pass() -> Pass | None:
    """Returns the pass that is open, or None if there is none or this is a backward pass inside it."""
    if not _OPEN:
        return None
    node = running_node_number()
    for opened in _OPEN:
        if node == opened.opened_in and (node is None or opened.thread is OWN.thread):
            return opened
    return None


def pass_being_recomputed() -> Pass | None:
    node = running_node_number()
    if node is None:
        return None
    earlier = (each for each in reversed(list(PASSES.values())) if each.nodes and each.nodes.start <= node)
    return latest if (latest := next(earlier, None)) and node in latest.nodes else None


def disown_nodes() -> None:
    """Each thread numbers its nodes from 0. Once this one drops without a key, others' numbers may also be its own."""
    if (thread := OWN.thread).passes_disowned == _newest:
        return
    for each in itertools.takewhile(lambda each: each.number > thread.passes_disowned, reversed(list(PASSES.values()))):
        if each.thread is not thread:
            each.nodes = range(0)
    thread.passes_disowned = _newest


def block_of(module: int) -> KeyedBlock | None:
    live = live_pass()
    return None if live is None else live.block_of(module)


def note_compiled_site(module: int) -> None:
    for block in live.blocks if (live := live_pass()) else ():
        block.has_compiled_sites |= module in block.members


def at_cursor() -> tuple[Pass | None, int, Site | None]:
    number, place = read_cursor() or (0, 0)
    found = PASSES.get(number)
    return found, place, found.sites[place] if found and place < len(found.sites) else None
