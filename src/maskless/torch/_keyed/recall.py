"""Tells which site a draw belongs to: the next of an open pass, or an earlier one that a checkpoint recomputes.

Each GPU recomputes on a thread of its own, and those threads overwrite one another's cursor. So with several GPUs, a
checkpointed draw is known by its stamp instead: the state of its own device's generator, which it then moves on.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from maskless.torch._internals import may_be_checkpointed, running_node_number, without_dispatch_modes
from maskless.torch._keyed.passes import (
    MOST_PASSES,
    OUTLIVED,
    OWN,
    PASSES,
    Pass,
    at_cursor,
    disown_nodes,
    drop_cursor,
    live_pass,
    move_cursor,
    note_move,
    pass_being_recomputed,
    read_cursor,
)
from maskless.torch._keyed.placing import NO_SAMPLES
from maskless.torch._keyed.records import Member, Site
from maskless.torch._probe import generators
from maskless.torch._runtime.ambient import running

# These take the place of a module's id. A checkpoint that starts inside a method recomputes with no module around it.
NO_MODULE, OTHER_MODULE = 0, 1
_are_stamps_in_use, _forward_calls, keyed_draws = False, 0, 0


class Request(NamedTuple):
    """Describes a draw that is about to be made."""

    module: int
    device: torch.device
    fits: Callable[[Site], bool]  # It tells whether the tensor suits the ids of an earlier site.
    axis: int = NO_SAMPLES  # Compiled code was traced for this batch axis.
    is_compiled: bool = False

    def unkeyed(self) -> Site:
        return Site(self.module, Member("a module that is not keyed", self.axis))


def is_keying() -> bool:
    """Tells whether a draw now may be a keyed one, or repeat one."""
    global _forward_calls
    if running.now.is_trial:
        return False
    if read_cursor() or live_pass():
        return True
    if running_node_number() is None:
        _forward_calls += 1
    elif pass_being_recomputed() or _is_at_stamp():
        return True
    disown_nodes()
    return False


def __getattr__(name: str) -> bool:
    """Dynamo reads a module's attribute again before each call of compiled code, which is how it guards on this."""
    if name == "IS_KEYING":
        return bool(PASSES) and is_keying()
    if name == "FOLLOWS_ROWS":
        return follows_rows()
    raise AttributeError(name)


def is_repeating_a_block() -> bool:
    """Tells whether a checkpoint opens a block again, whose draws the outer one has recorded."""
    return running_node_number() is not None and not live_pass() and (read_cursor() is not None or _is_at_stamp())


def _stamp_of(device: torch.device) -> int:
    return hash((device, generators.state_of(device)))


def _stamped(device: torch.device) -> tuple[Pass, int] | None:
    """Returns the pass and the place that the device's generator points at.

    Seeding repeats stamps. So they count only in a pass that something else points at too: the running node, a
    recomputation around this one, or the cursor. Any draw outside backward shows that a recomputation has ended.
    """
    if not _are_stamps_in_use or device.type == "cpu":
        return None
    last, forward_calls = OWN.thread.last_stamped or (None, 0)
    around = last if running_node_number() is not None and forward_calls == _forward_calls else None
    stamp, passes = _stamp_of(device), (pass_being_recomputed(), around, at_cursor()[0])
    return next(((each, each.stamps[stamp]) for each in passes if each and stamp in each.stamps), None)


def _is_at_stamp() -> bool:
    is_possible = _are_stamps_in_use and running_node_number() is not None
    return is_possible and _stamped(generators.current_accelerator()) is not None


def _move_device_on(device: torch.device) -> None:
    before = generators.state_of(device)
    with without_dispatch_modes():
        torch.empty(1, device=device).uniform_()
    note_move(device, before, generators.state_of(device))


def _restored(device: torch.device, is_compiled: bool = False) -> tuple[Pass | None, int, Site | None]:
    """Returns the pass, the place and the site that the generators point at."""
    if stamped := _stamped(device):
        return *stamped, stamped[0].sites[stamped[1]]
    earlier, place, site = at_cursor()
    # A compiled checkpoint restores only the cursor, which will do for a pass that has one GPU.
    is_enough = site is None or site.stamp is None or (is_compiled and earlier and earlier.gpus == {device})
    return (earlier, place, site) if is_enough else (None, 0, None)


def _repeated(earlier: Pass, place: int, device: torch.device) -> Site:
    move_cursor(earlier, place + 1)
    if earlier.sites[place].stamp is not None:
        OWN.thread.last_stamped = earlier, _forward_calls
        _move_device_on(device)
    return earlier.sites[place]


def follows_rows() -> bool:
    """Tells whether the pass that is running or being recomputed, if there is one, can key a subset of its batch."""
    current = live_pass() or (running_node_number() is not None and (at_cursor()[0] or pass_being_recomputed()))
    return not current or (current.follows_rows and all(each.follows_rows for each in current.blocks))


def name_of(module: int, device: torch.device) -> str | None:
    """Returns the module's name, if it is a keyed one of the pass that is running or being recomputed."""
    if live := live_pass():
        return block.members[module].name if (block := live.block_of(module)) else None
    site = _restored(device)[2]
    return site.member.name if site and site.key and module in (site.module, NO_MODULE) else None


def site_label(name: str) -> str:
    return f"the dropout in {name or 'the model itself'}"


def next_site(request: Request) -> Site:
    """Returns the site of the draw that is about to be made. It has no key if the module is no keyed model's."""
    global keyed_draws, _are_stamps_in_use, _forward_calls
    module, device = request.module, request.device
    live = live_pass()
    block = None if live is None else live.block_of(module)
    if live is None and running_node_number() is not None:
        return _recomputed_site(request)
    if live is not None and live.thread is not OWN.thread:
        if block is not None:
            name = site_label(block.members[module].name)
            raise RuntimeError(f"{name} runs on another thread than the one that entered keyed")
        return request.unkeyed()
    if live is not None and module == NO_MODULE:
        raise RuntimeError("inside keyed, a call outside the patched modules needs an rng. Is the model patched?")
    keyed_draws += 1
    _forward_calls += running_node_number() is None
    earlier, place, site = _restored(device)
    if earlier is not None and site is not None:  # The user has restored the generator.
        if site.module == module and (request.fits(site) if live is None else site.block == (block and block.number)):
            return _repeated(earlier, place, device)
        if live is not None and site.stamp is None:
            earlier.forks.add(place)
    if live is None:
        drop_cursor()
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
    (earlier, place, site), recomputed = _restored(request.device, request.is_compiled), pass_being_recomputed()
    was_ordinary = torch.initial_seed() in OUTLIVED and (earlier is None or earlier is not recomputed)
    if was_ordinary and (site is None or (site.stamp is None and not (site.module == module and request.fits(site)))):
        drop_cursor()  # The first run did so too.
        return unkeyed
    if (cursor := read_cursor()) is not None and cursor[0] not in PASSES:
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
