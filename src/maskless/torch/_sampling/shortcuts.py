"""Makes all of a batch's draws, by the best shortcut that reproduces the first one in this very call.

There are three. Draws run side by side. What comes before the first dropout is kept for later groups. And rows of like
length run together, without their padding. The plain way is a loop of single draws.
"""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from maskless.torch._probe import generators
from maskless.torch._probe.rows import selected
from maskless.torch._probe.trees import is_close, tensors_of, with_leaves
from maskless.torch._sampling.first_draw import first_draw
from maskless.torch._sampling.footprint import Footprint
from maskless.torch._sampling.lengths import LikeRows, joined, parts_of
from maskless.torch._sampling.prefix import Prefix
from maskless.torch._sampling.sampler import TOLERANCE, Sampler
from maskless.torch._sampling.selecting import Picked

# The draws of one group may hold this many bytes. On a CPU, larger groups are no faster. The GPU's is a guess.
CPU_BOUND, GPU_BOUND = 64 << 20, 1 << 30
_LEAST_SHARE_TO_SPARE = 0.2  # Sparing less of a pass than this would gain too little to pay for its check.
# A pass over one more part costs about 10 ms of Python. In MiniLM, tensors of this many bytes take 40 ms to compute.
LEAST_SAVED_BY_A_PART = 32 << 20


class _Way(NamedTuple):
    group: int = 1
    prefix: Prefix | None = None
    parts: Sequence[LikeRows] = ()

    def run(self, sampler: Sampler, draws: Sequence[int]) -> Picked:
        if self.parts:
            return joined(self.parts, [sampler.on_rows(*part).run(draws) for part in self.parts])
        return sampler.run(draws, self.prefix)


def _are_close(expected: Picked, found: Picked) -> bool:
    return all(is_close(*pair, TOLERANCE) for pair in zip(tensors_of(expected), tensors_of(found), strict=True))


def _shows_no_change(sampler: Sampler, first: Tensor, again: Tensor, other: Tensor) -> bool:
    """Large constants would hide a change from a share of the norm, and an `argmax` can agree by chance."""
    rounding = sampler.rounding(first, other)
    return first.is_floating_point() and rounding > 0 and float((first - again).nan_to_num(0, 0, 0).norm()) <= rounding


def _parts(sampler: Sampler, first: Picked, work: int) -> list[LikeRows]:
    """Returns the batch's parts by length, if they spare enough work and the shortest one gets its own outputs."""
    if sampler.is_real is None or sampler.batch is None or sampler.batch.runs is not None or not sampler.found.cut:
        return []
    parts = parts_of(sampler.is_real)
    saved = work * (1 - sum(part.size for part in parts) / sampler.is_real.size)
    if saved < max(_LEAST_SHARE_TO_SPARE * work, LEAST_SAVED_BY_A_PART * len(parts)):
        return []
    with contextlib.suppress(Exception):  # An output for each token fails here, as does a model that reads padding.
        expected = with_leaves(first, lambda whole: selected(whole, 1, parts[-1].rows))
        return parts if _are_close(expected, sampler.on_rows(*parts[-1]).run([0])) else []
    return []


def _shortcuts(sampler: Sampler, first: Picked, footprint: Footprint, count: int) -> list[_Way]:
    """Returns those that are worth trying, from the best."""
    if sampler.block is None or sampler.block.has_compiled_sites or not footprint.peak or count < 3:
        return []
    for generation in (1, 2):  # A full collection takes 0.2 s once transformers is loaded.
        if footprint.alive:
            gc.collect(generation)
    if footprint.alive:  # A hook keeps something of each draw, which would be of no use to it outside `vmap`.
        return []
    is_on_cpu = all(x.is_cpu for x in tensors_of(sampler.inputs))
    fitting = (CPU_BOUND if is_on_cpu else GPU_BOUND) / footprint.peak
    group = max(1, min(count, int(fitting)))
    ways = [_Way(group)] if group > 1 else []
    if footprint.made_before_dropout >= _LEAST_SHARE_TO_SPARE * footprint.made:
        prefix = sampler.prefix or Prefix(sampler.model, set(sampler.block.counts))
        if group == count and sampler.droppers is None:  # Neither a later group nor a later batch would gain.
            return [*ways, _Way(1, prefix)]
        return [_Way(size, prefix) for size in sorted({group, 1}, reverse=True)] + ways
    if is_on_cpu and sampler.is_real is not None and (parts := _parts(sampler, first, footprint.made * count)):
        group = max(1, min(count, int(fitting * sampler.is_real.size / max(part.size for part in parts))))
        return [_Way(size, parts=parts) for size in sorted({group, 1}, reverse=True)] + ways
    return ways


def _checked(sampler: Sampler, way: _Way, first: Picked, count: int) -> list[Picked] | None:
    """Returns the groups of later draws that were made to check the shortcut, or None if it does not work.

    The first draw is made again last, so it comes after others in its group, or gets a prefix that others computed.
    """
    has_two_groups = way.prefix or way.group == 1
    others = range(1, min(count, way.group * (2 if has_two_groups else 1)))
    groups = [others[: way.group], [*others[way.group :], 0]] if has_two_groups else [[*others, 0]]
    with contextlib.suppress(Exception):  # A fault of the model's own shows again in the plain loop.
        *found, last = [way.run(sampler, draws) for draws in groups]
        again = with_leaves(last, lambda part: part[-1:])
        found.append(with_leaves(last, lambda part: part[:-1]))
        runs = zip(*map(tensors_of, (first, again, found[0])), strict=True)
        is_unchanged = (_shows_no_change(sampler, *(part[0] for part in parts)) for parts in runs)
        if _are_close(first, again) and (not way.parts or all(is_unchanged)):
            return found
    return None


def groups_of_draws(sampler: Sampler, count: int) -> Iterator[Picked]:
    states, way, done = generators.states(), _Way(), 1
    first, footprint = first_draw(sampler)
    has_noise = sampler.snapshot.has_drawn() or generators.states() != states
    yield first
    for shortcut in [] if has_noise else _shortcuts(sampler, first, footprint, count):
        if (found := _checked(sampler, shortcut, first, count)) is not None:
            way, done = shortcut, 1 + sum(len(tensors_of(group)[0]) for group in found)
            if way.prefix and sampler.droppers is not None:
                sampler.droppers.update(way.prefix.droppers)
            yield from found
            break
    for start in range(done, count, way.group):
        yield way.run(sampler, range(start, min(start + way.group, count)))
