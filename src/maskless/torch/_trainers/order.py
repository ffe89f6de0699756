"""Says where a loader would give a step other samples in another layout, which no check of a few samples can show."""

from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset


def doubts(
    loader: DataLoader[Any], batches: Any, micro_batches: int, ranks: int, most_steps: int, multiple: int = 1
) -> Iterator[str]:
    """`batches` is the loader's batch sampler. Repeated samples fill an epoch up to a multiple of `multiple`."""
    if isinstance(loader.dataset, IterableDataset):
        if loader.num_workers > 1:
            yield "workers take turns by the batch on an iterable data set. Use one worker"
    elif type(batches).__iter__ is not BatchSampler.__iter__:
        yield f"its {type(batches).__name__} forms batches of its own. Use a plain batch size"
    elif isinstance(sampler := batches.sampler, Sized) and not 0 <= most_steps * micro_batches < len(loader):
        if isinstance(sampler, DistributedSampler):
            size, filled = len(sampler.dataset), sampler.total_size  # type: ignore[arg-type]
        else:
            size, filled = len(sampler), len(sampler) + -len(sampler) % multiple
        round_size, step_size = batches.batch_size * ranks, batches.batch_size * ranks * micro_batches
        used = filled - filled % round_size if batches.drop_last else filled
        if used != (plain := size - size % step_size if batches.drop_last else size):
            yield (
                f"an epoch has {used} samples here, and {plain} with one batch to a step. "
                f"Cut the data set to a multiple of {step_size}"
            )
