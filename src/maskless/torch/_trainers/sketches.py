"""Compares what modules return for a batch and for a part of it, with no knowledge of where a sample lies.

An output is taken as a set of vectors. Each vector of the part should be among those of the whole batch. Padding need
not be, so only those vectors count that are found there when nothing is dropped.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from maskless.torch._probe.trees import tensors_of

_WIDTH = 16  # A random projection to this many values keeps a distance to within about a third.
_MOST_VECTORS, _MOST_COMPARED = 1 << 16, 64
_MARGIN = 3  # A vector counts only if rounding alone stays this far below the tolerance.
_SHARE_OF_A_FAULT = 0.1


@functools.lru_cache(64)
def _projection(length: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(length, _WIDTH, generator=generator, dtype=torch.float32, device="cpu").to(device)


class Sketches:
    """Holds a short form of the vectors that some modules have returned, in the order of their first calls."""

    def __init__(self) -> None:
        self._parts = defaultdict[tuple[int, int, int], list[Tensor]](list)

    def add(self, module: int, output: object, real_tokens: np.ndarray | None) -> None:
        """Known padding is left out, since a loss that works in chunks gives a row more of it in a smaller batch."""
        x = next((x for x in tensors_of(output) if x.is_floating_point() and x.dim() > 1 and x.numel()), None)
        if x is None or x.is_nested:
            return
        for axis in {1, x.dim() - 1}:  # Channels come first or last, and the other of these axes may be padded.
            if x.numel() <= _MOST_VECTORS * (length := x.shape[axis]):
                with torch.autocast(x.device.type, enabled=False):
                    vectors = x.movedim(axis, -1).reshape(-1, length).float() @ _projection(length, x.device)
                if (
                    real_tokens is not None
                    and axis == x.dim() - 1
                    and x.shape[:-1] in (real_tokens.shape, (real_tokens.size,))
                ):
                    vectors = vectors[torch.from_numpy(real_tokens).flatten()]
                self._parts[module, axis, length].append(vectors.cpu())

    def vectors(self) -> dict[tuple[int, int, int], Tensor]:
        return {place: torch.cat(parts) for place, parts in self._parts.items()}


def _distances(chosen: Tensor, others: Tensor) -> Tensor:
    """Returns them as shares of each chosen vector's length. Doubles keep the distances between close ones."""
    return torch.cdist(chosen.double(), others.double()) / chosen.norm(dim=1, keepdim=True).clamp(min=1e-30)


class Matches:
    """Knows which of a part's vectors are in the whole batch when nothing is dropped."""

    def __init__(self, whole: Sketches, part: Sketches, tolerance: float) -> None:
        self._tolerance, wholes = tolerance, whole.vectors()
        self._weights: dict[tuple[int, int, int], tuple[int, Tensor, Tensor]] = {}
        shares = defaultdict[int, float](float)
        for place, vectors in part.vectors().items():
            rows = vectors.norm(dim=1).gt(0).nonzero()[:, 0]
            if place in wholes and len(rows):
                rows = rows[torch.linspace(0, len(rows) - 1, min(len(rows), _MOST_COMPARED), device="cpu").long()]
                # Equal vectors, as those of padding often are, weigh as one.
                weights = 1 / _distances(vectors[rows], vectors).le(tolerance / _MARGIN).sum(1).clamp(min=1)
                distances = _distances(vectors[rows], wholes[place])
                found = weights * distances.le(tolerance / _MARGIN).any(1)
                alike = weights * distances.le(tolerance * _MARGIN).any(1)
                self._weights[place] = len(vectors), rows, found
                shares[place[0]] = max(shares[place[0]], float(alike.sum() / weights.sum()))
        self.unlike = [module for module, share in shares.items() if share < 0.5]

    def faults(self, whole: Sketches, part: Sketches) -> Iterator[int]:
        """Yields the modules whose vectors are no longer found, now that something is dropped."""
        wholes, parts = whole.vectors(), part.vectors()
        for place, (count, rows, weights) in self._weights.items():
            if place in wholes and len(parts.get(place, ())) == count:
                chosen = parts[place][rows]
                is_near = _distances(chosen, wholes[place]).le(self._tolerance).any(1)
                is_lost = ~is_near & chosen.isfinite().all(1)
                lost, total = float(weights[is_lost].sum()), float(weights.sum())
                if lost > _SHARE_OF_A_FAULT * total and (lost > 1.5 or 2 * lost >= total):
                    yield place[0]
