"""Records the draws of keyed passes, and finds them again for a recomputation.

A checkpoint restores the default generator before it recomputes. During a keyed pass, the seed that the CPU's generator
reports is therefore a cursor: it names the pass and its next draw. The generator's stream is not touched.

Each GPU recomputes on a thread of its own, and those threads overwrite one another's cursor. So with several GPUs, a
checkpointed draw is known by its stamp instead: the state of its own device's generator, which it then moves on.
"""

import contextlib
import itertools
import secrets
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from maskless.torch._internals import (
    cpu_generator_state,
    may_be_checkpointed,
    next_node_number,
    running_node_number,
    set_reported_seed,
    without_dispatch_modes,
)
from maskless.torch._keyed.placing import NO_SAMPLES
from maskless.torch._keyed.records import KeyedBlock, Member, Site
from maskless.torch._probe import generators
from maskless.torch._probe.restoring import Changes
from maskless.torch._runtime.ambient import running

MOST_PASSES = 1024
# These take the place of a module's id. A checkpoint that starts inside a method recomputes with no module around it.
NO_MODULE, OTHER_MODULE = 0, 1
_DRAW_BITS = 24
_initial_seed = torch.default_generator.initial_seed
# It is random so that no user's seed, or other process's cursor, passes for one of ours.
_FIRST_NUMBER = 2**38 + secrets.randbits(38)


class Request(NamedTuple):
    """Describes a draw that is about to be made."""

    module: int
    device: torch.device
    fits: Callable[[Site], bool]  # It tells whether the tensor suits the ids of an earlier site.
    axis: int = NO_SAMPLES  # Compiled code was traced for this batch axis.
    is_compiled: bool = False

    def unkeyed(self) -> Site:
        return Site(self.module, Member("a module that is not keyed", self.axis))


class _Thread:
    """Stands for a thread, since the system gives a new thread the number of one that has ended."""

    passes_disowned = 0
    last_stamped: "tuple[_Pass, int] | None" = None  # This is its last recomputed pass, and `_plain_calls` then.


class _OwnThread(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


_OWN = _OwnThread()


@dataclass(eq=False)
class _Pass:
    """Records the draws of an outermost block. Blocks inside it add to its sites."""

    number: int
    own_seed: int
    opened_in: int | None  # This is the autograd node that was running when the pass was opened.
    thread: _Thread = field(default_factory=lambda: _OWN.thread)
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


PASSES: dict[int, _Pass] = {}  # This keeps the latest by number, as reentrant checkpoints leave no graph to own them.
_OPEN: list[_Pass] = []
_SET_ASIDE: list[_Pass] = []
_OUTLIVED: set[int] = set()  # These cursors were restored after their block, and met by an ordinary draw.
_HOLDER: dict[str, _Thread] = {}  # Unlike a lock, this can be given up twice, as it may be after a Ctrl-C.
_numbers = itertools.count(_FIRST_NUMBER)
_newest = _FIRST_NUMBER - 1
_are_stamps_in_use, _plain_calls, keyed_draws = False, 0, 0


def _cursor() -> tuple[int, int] | None:
    number, place = divmod(_initial_seed(), 1 << _DRAW_BITS)
    return (number, place) if _FIRST_NUMBER <= number <= _newest else None


def _users_seed() -> int:
    cursor = _cursor()
    return torch.initial_seed() if cursor is None else PASSES[cursor[0]].own_seed if cursor[0] in PASSES else 0


def _move_cursor(current: _Pass, place: int) -> None:
    if _cursor() is None:  # The user may have seeded the generator since.
        current.own_seed = torch.initial_seed()
    set_reported_seed((current.number << _DRAW_BITS) + place)


def _drop_cursor() -> None:
    if _cursor() is not None:
        _OUTLIVED.add(torch.initial_seed())
        set_reported_seed(_users_seed())


def is_undisturbed() -> bool:
    """Tells whether a pass is open whose generator was neither seeded nor given a state from before the block."""
    live, cursor = _live_pass(), _cursor()
    return live is not None and cursor is not None and cursor[0] == live.number and not live.was_seeded


def _hold(changes: Changes) -> None:
    thread = _OWN.thread
    if _HOLDER.get("thread") is not thread:
        changes.append(lambda: _HOLDER.get("thread") is thread and _HOLDER.clear())  # type: ignore[func-returns-value]
    if _HOLDER.setdefault("thread", thread) is not thread:
        raise RuntimeError("keyed is open on another thread. Its checkpoints and ours would share torch's generator")


@contextlib.contextmanager
def opened(block: KeyedBlock) -> Iterator[None]:
    live, in_backward = _live_pass(), running_node_number() is not None
    if live is None and in_backward and (_cursor() is not None or _is_at_stamp()):
        yield  # A checkpoint repeats this block, whose draws the outer one has recorded.
        return
    with Changes() as changes:
        if not in_backward:  # A device's thread runs backward for a thread that is waiting, perhaps inside a block.
            _hold(changes)
        with contextlib.nullcontext(live) if live else _new_pass() as current:
            _move_cursor(current, len(current.sites))
            current.blocks.append(block)
            try:
                yield
            finally:
                current.blocks.remove(block)
                current.follows_rows &= block.follows_rows
                block.tables.clear()


@contextlib.contextmanager
def _new_pass() -> Iterator[_Pass]:
    global _newest
    current, first_node = _Pass(next(_numbers), _users_seed(), running_node_number()), next_node_number()
    _newest = max(_newest, current.number)
    if current.opened_in is None:
        current.nodes = range(first_node, 2**63)
        # A block inside a checkpoint is opened again, and makes its keys anew.
        if not may_be_checkpointed():
            current.has_stamps, current.gpus = len(generators.accelerators()) > 1, set()
    PASSES[current.number] = current
    _OPEN.append(current)
    try:
        yield current
    finally:
        _OPEN[:] = [each for each in _OPEN if each is not current]
        current.nodes = current.nodes[: next_node_number() - first_node]
        if _cursor() is not None:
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
    _note_move(generators.CPU, before, cpu_generator_state())


def _note_move(device: torch.device, before: bytes, after: bytes) -> None:
    for block in (block for each in (*_OPEN, *_SET_ASIDE) for block in each.blocks):
        if block.states.get(device) == before:
            block.states[device] = after


def _live_pass() -> _Pass | None:
    """Returns the pass that is open, or None if there is none or this is a backward pass inside it."""
    if not _OPEN:
        return None
    node = running_node_number()
    for opened in _OPEN:
        if node == opened.opened_in and (node is None or opened.thread is _OWN.thread):
            return opened
    return None


def _pass_being_recomputed() -> _Pass | None:
    node = running_node_number()
    if node is None:
        return None
    earlier = (each for each in reversed(list(PASSES.values())) if each.nodes and each.nodes.start <= node)
    return latest if (latest := next(earlier, None)) and node in latest.nodes else None


def _disown_nodes() -> None:
    """Each thread numbers its nodes from 0. Once this one drops without a key, others' numbers may also be its own."""
    thread = _OWN.thread
    for each in itertools.takewhile(lambda each: each.number > thread.passes_disowned, reversed(list(PASSES.values()))):
        if each.thread is not thread:
            each.nodes = range(0)
    thread.passes_disowned = _newest


def is_keying() -> bool:
    """Tells whether a draw now may be a keyed one, or repeat one."""
    global _plain_calls
    if running.now.is_trial:
        return False
    if _FIRST_NUMBER <= _initial_seed() >> _DRAW_BITS <= _newest or (_OPEN and _live_pass()):
        return True
    if running_node_number() is None:
        _plain_calls += 1
    elif _pass_being_recomputed() or _is_at_stamp():
        return True
    if _OWN.thread.passes_disowned != _newest:
        _disown_nodes()
    return False


def __getattr__(name: str) -> bool:
    """Dynamo reads a module's attribute again before each call of compiled code, which is how it guards on this."""
    if name == "IS_KEYING":
        return bool(PASSES) and is_keying()
    raise AttributeError(name)


def block_of(module: int) -> KeyedBlock | None:
    live = _live_pass()
    return None if live is None else live.block_of(module)


def note_compiled_site(module: int) -> None:
    for block in live.blocks if (live := _live_pass()) else ():
        block.has_compiled_sites |= module in block.members


def _stamp_of(device: torch.device) -> int:
    return hash((device, generators.state_of(device)))


def _stamped(device: torch.device) -> tuple[_Pass, int] | None:
    """Returns the pass and the place that the device's generator points at.

    Seeding repeats stamps. So they count only in a pass that something else points at too: the running node, a
    recomputation around this one, or the cursor.
    """
    if not _are_stamps_in_use or device.type == "cpu":
        return None
    last, plain_calls = _OWN.thread.last_stamped or (None, 0)
    around = last if running_node_number() is not None and plain_calls == _plain_calls else None
    stamp, passes = _stamp_of(device), (_pass_being_recomputed(), around, _at_cursor()[0])
    return next(((each, each.stamps[stamp]) for each in passes if each and stamp in each.stamps), None)


def _is_at_stamp() -> bool:
    is_possible = _are_stamps_in_use and running_node_number() is not None
    return is_possible and _stamped(generators.current_accelerator()) is not None


def _move_device_on(device: torch.device) -> None:
    before = generators.state_of(device)
    with without_dispatch_modes():
        torch.empty(1, device=device).uniform_()
    _note_move(device, before, generators.state_of(device))


def _at_cursor() -> tuple[_Pass | None, int, Site | None]:
    number, place = _cursor() or (0, 0)
    found = PASSES.get(number)
    return found, place, found.sites[place] if found and place < len(found.sites) else None


def _restored(device: torch.device, is_compiled: bool = False) -> tuple[_Pass | None, int, Site | None]:
    """Returns the pass, the place and the site that the generators point at."""
    if stamped := _stamped(device):
        return *stamped, stamped[0].sites[stamped[1]]
    earlier, place, site = _at_cursor()
    # A compiled checkpoint restores only the cursor, which will do for a pass that has one GPU.
    is_enough = site is None or site.stamp is None or (is_compiled and earlier and earlier.gpus == {device})
    return (earlier, place, site) if is_enough else (None, 0, None)


def _repeated(earlier: _Pass, place: int, device: torch.device) -> Site:
    _move_cursor(earlier, place + 1)
    if earlier.sites[place].stamp is not None:
        _OWN.thread.last_stamped = earlier, _plain_calls
        _move_device_on(device)
    return earlier.sites[place]


def follows_rows() -> bool:
    """Tells whether the pass that is running or being recomputed, if there is one, can key a subset of its batch."""
    current = _live_pass() or (running_node_number() is not None and (_at_cursor()[0] or _pass_being_recomputed()))
    return not current or (current.follows_rows and all(each.follows_rows for each in current.blocks))


def name_of(module: int, device: torch.device) -> str | None:
    """Returns the module's name, if it is a keyed one of the pass that is running or being recomputed."""
    if live := _live_pass():
        return block.members[module].name if (block := live.block_of(module)) else None
    site = _restored(device)[2]
    return site.member.name if site and site.key and module in (site.module, NO_MODULE) else None


def site_label(name: str) -> str:
    return f"the dropout in {name or 'the model itself'}"


def next_site(request: Request) -> Site:
    """Returns the site of the draw that is about to be made. It has no key if the module is no keyed model's."""
    global keyed_draws, _are_stamps_in_use
    module, device = request.module, request.device
    live = _live_pass()
    block = None if live is None else live.block_of(module)
    if live is None and running_node_number() is not None:
        return _recomputed_site(request)
    if live is not None and live.thread is not _OWN.thread:
        if block is not None:
            name = site_label(block.members[module].name)
            raise RuntimeError(f"{name} runs on another thread than the one that entered keyed")
        return request.unkeyed()
    if live is not None and module == NO_MODULE:
        raise RuntimeError("inside keyed, a call outside the patched modules needs an rng. Is the model patched?")
    keyed_draws += 1
    earlier, place, site = _restored(device)
    if earlier is not None and site is not None:  # The user has restored the generator.
        if site.module == module and (request.fits(site) if live is None else site.block == (block and block.number)):
            return _repeated(earlier, place, device)
        if live is not None and site.stamp is None:
            earlier.forks.add(place)
    if live is None:
        _drop_cursor()
        return request.unkeyed()
    live.was_seeded |= earlier is not live
    site = block.next_site(module) if block else request.unkeyed()
    for each in () if block else live.blocks:
        each.has_unkeyed_sites = True
    if live.gpus is not None and device != generators.CPU and may_be_checkpointed():
        live.gpus.add(device)
        if live.has_stamps:
            site, _are_stamps_in_use = site._replace(stamp=(stamp := _stamp_of(device))), True
            live.stamps[stamp] = len(live.sites)
        elif len(live.gpus) > 1:
            raise RuntimeError(f"checkpoints inside keyed need {device} in use already. Make a tensor there first")
    live.sites.append(site)
    return _repeated(live, len(live.sites) - 1, device)


def _recomputed_site(request: Request) -> Site:
    module, unkeyed = request.module, request.unkeyed()
    (earlier, place, site), recomputed = _restored(request.device, request.is_compiled), _pass_being_recomputed()
    was_ordinary = torch.initial_seed() in _OUTLIVED and (earlier is None or earlier is not recomputed)
    if was_ordinary and (site is None or (site.stamp is None and not (site.module == module and request.fits(site)))):
        _drop_cursor()  # The first run did so too.
        return unkeyed
    if (cursor := _cursor()) is not None and cursor[0] not in PASSES:
        raise RuntimeError(f"a checkpoint recomputes a keyed pass that is not among the last {MOST_PASSES}")
    if earlier is not None and site is not None and place not in earlier.forks:
        is_same = module in (site.module, NO_MODULE, OTHER_MODULE) or site.module == OTHER_MODULE
        if is_same and (site.key or site.member.axis == request.axis):
            return _repeated(earlier, place, request.device)
    sites = [site for each in (recomputed, earlier) if each for site in each.sites]
    name = next((each.member.name for each in sites if module in (each.module, NO_MODULE, OTHER_MODULE)), None)
    if earlier is None and name is None:
        return unkeyed
    raise RuntimeError(
        f"{site_label(unkeyed.member.name if name is None else name)} is being recomputed, and cannot tell which mask "
        "it had in its keyed pass. The checkpoint must restore torch's generator (preserve_rng_state=True) and run the "
        "same code again, and the generator must not be seeded or restored inside keyed"
    )
