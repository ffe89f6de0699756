"""The draws of keyed passes, and how a recomputation finds them again.

A checkpoint restores the default generator before it recomputes. During a keyed pass, the seed that the CPU's generator
reports is therefore a cursor: it names the pass and its next draw. The generator's stream is not touched.
"""

import contextlib
import hashlib
import itertools
import secrets
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from maskless.torch._internals import next_node_number, running_node_number, set_reported_seed

MOST_PASSES = 1024
UNBATCHED, NO_SAMPLES = -1, -2  # in place of a batch axis
# In place of a module's id. A checkpoint that starts inside a method recomputes with no module around its draws.
NO_MODULE, OTHER_MODULE = 0, 1
_DRAW_BITS = 24
_FIRST_NUMBER = 2**38 + secrets.randbits(
    38
)  # so that no user's seed, or other process's cursor, passes for one of ours


class Site(NamedTuple):
    """One draw of a pass."""

    module: int  # its id
    axis: int
    name: str = "a module that is not keyed"
    key: tuple[int, int] | None = None
    ids: np.ndarray | None = None
    block: int | None = None  # its number


@dataclass(eq=False)
class Block:
    """What one `with keyed` was given."""

    key: tuple[int, int]
    ids: np.ndarray | None
    modules: dict[int, tuple[str, int]]  # by id: each one's name and batch axis
    counts: Counter[int] = field(default_factory=Counter)
    has_compiled_sites: bool = False
    number: int = field(default_factory=itertools.count().__next__)

    def next_site(self, module: int) -> Site:
        (name, axis), (seed, stream) = self.modules[module], self.key
        digest = hashlib.sha256(f"{stream} {self.counts[module]} {name}".encode()).digest()
        self.counts[module] += 1
        return Site(module, axis, name, (seed, int.from_bytes(digest[:8], "little")), self.ids, self.number)


@dataclass(eq=False)
class _Pass:
    """An outermost block. Those inside it add to its sites."""

    number: int
    own_seed: int
    nodes: range  # the numbers of the autograd nodes that it made
    opened_in: int | None  # the node that was running then
    thread: int = field(default_factory=threading.get_ident)
    sites: list[Site] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    forks: set[int] = field(default_factory=set)  # the places at which a restored generator went on with another draw


PASSES: dict[int, _Pass] = {}  # the latest, by number. Reentrant checkpoints leave no graph that could own them
_OPEN: list[_Pass] = []
_lock = threading.RLock()
_count = 0


def _cursor() -> tuple[int, int] | None:
    number, place = divmod(torch.initial_seed(), 1 << _DRAW_BITS)
    return (number, place) if 0 <= number - _FIRST_NUMBER < _count else None


def _move_cursor(current: _Pass, place: int) -> None:
    if _cursor() is None:  # the user may have seeded the generator since
        current.own_seed = torch.initial_seed()
    set_reported_seed((current.number << _DRAW_BITS) + place)


@contextlib.contextmanager
def opened(block: Block) -> Iterator[None]:
    if not _lock.acquire(blocking=False):
        raise RuntimeError("keyed is open on another thread. Its checkpoints and ours would share torch's generator")
    try:
        live = _live_pass()
        if live is None and running_node_number() is not None and _cursor() is not None:
            yield  # a checkpoint repeats this block, whose draws the outer one has recorded
            return
        with contextlib.nullcontext(live) if live else _new_pass() as current:
            _move_cursor(current, len(current.sites))
            current.blocks.append(block)
            try:
                yield
            finally:
                current.blocks.remove(block)
    finally:
        _lock.release()


@contextlib.contextmanager
def _new_pass() -> Iterator[_Pass]:
    global _count
    current = _Pass(
        _FIRST_NUMBER + _count, torch.initial_seed(), range(next_node_number(), 2**63), running_node_number()
    )
    _count += 1
    PASSES[current.number] = current
    _OPEN.append(current)
    try:
        yield current
    finally:
        _OPEN.remove(current)
        current.nodes = range(current.nodes.start, next_node_number())
        if _cursor() is not None:
            set_reported_seed(current.own_seed)
        if len(PASSES) > MOST_PASSES:
            del PASSES[next(iter(PASSES))]


def _live_pass() -> _Pass | None:
    """The one that is open, unless this is a backward pass inside it."""
    return next((each for each in _OPEN if running_node_number() == each.opened_in), None)


def _pass_being_recomputed() -> _Pass | None:
    node = running_node_number()
    if node is None:
        return None
    earlier = (each for each in reversed(list(PASSES.values())) if each.nodes.start <= node)
    return latest if (latest := next(earlier, None)) and node in latest.nodes else None


def is_keying() -> bool:
    """Whether a draw now may be a keyed one, or repeat one."""
    return _cursor() is not None or bool(_live_pass() or _pass_being_recomputed())


def __getattr__(name: str) -> Any:
    """Dynamo reads a module's attribute again before each call of compiled code, which is how it guards on this."""
    if name == "IS_KEYING":
        return bool(PASSES) and is_keying()
    raise AttributeError(name)


def blocks_of(module: int) -> list[Block]:
    """The open blocks whose model holds this module, from the innermost."""
    live = _live_pass()
    return [] if live is None else [each for each in reversed(live.blocks) if module in each.modules]


def _at_cursor() -> tuple[_Pass | None, int, Site | None]:
    number, place = _cursor() or (0, 0)
    found = PASSES.get(number)
    return found, place, found.sites[place] if found and place < len(found.sites) else None


def name_of(module: int) -> str | None:
    """If the module is a keyed one of the pass that is running or being recomputed."""
    if _live_pass():
        return next((block.modules[module][0] for block in blocks_of(module)), None)
    site = _at_cursor()[2]
    return site.name if site and site.key and module in (site.module, NO_MODULE) else None


def label(name: str) -> str:
    return f"the dropout in {name or 'the model itself'}"


def next_site(module: int, axis: int = NO_SAMPLES) -> Site:
    """For a draw in this module. If that is no keyed model's, the site has no key, and this axis."""
    live, block, unkeyed = _live_pass(), next(iter(blocks_of(module)), None), Site(module, axis)
    if live is None and running_node_number() is not None:
        return _recomputed_site(unkeyed)
    if live is not None and live.thread != threading.get_ident():
        if block is not None:
            name = label(block.modules[module][0])
            raise RuntimeError(f"{name} runs on another thread than the one that entered keyed")
        return unkeyed
    if live is not None and module == NO_MODULE:
        raise RuntimeError("inside keyed, a call outside the patched modules needs an rng. Is the model patched?")
    earlier, place, site = _at_cursor()
    if earlier is not None and site is not None:  # the user has restored the generator
        if site.module == module and (live is None or site.block == (block and block.number)):
            _move_cursor(earlier, place + 1)
            return site
        earlier.forks.add(place)
    if live is None:
        return unkeyed
    live.sites.append(block.next_site(module) if block else unkeyed)
    _move_cursor(live, len(live.sites))
    return live.sites[-1]


def _recomputed_site(unkeyed: Site) -> Site:
    module, (earlier, place, site) = unkeyed.module, _at_cursor()
    if earlier is None and _cursor() is not None:
        raise RuntimeError(f"a checkpoint recomputes a keyed pass that is not among the last {MOST_PASSES}")
    if earlier is not None and site is not None and place not in earlier.forks:
        is_same = module in (site.module, NO_MODULE, OTHER_MODULE) or site.module == OTHER_MODULE
        if is_same and (site.key or site.axis == unkeyed.axis):
            _move_cursor(earlier, place + 1)
            return site
    sites = [site for each in (_pass_being_recomputed(), earlier) if each for site in each.sites]
    name = next((each.name for each in sites if module in (each.module, NO_MODULE, OTHER_MODULE)), None)
    if earlier is None and name is None:
        return unkeyed
    raise RuntimeError(
        f"{label(unkeyed.name if name is None else name)} is being recomputed, and cannot tell which mask it had in "
        "its keyed pass. The checkpoint must restore torch's generator (preserve_rng_state=True) and run the same "
        "code again, and the generator must not be seeded or restored inside keyed"
    )
