"""Knows the loaders and the step of Lightning's `Trainer`, as far as the check needs them."""

import importlib
import inspect
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset

from maskless.torch._probe.restoring import Changes
from maskless.torch._trainers import order
from maskless.torch._trainers.rehearsal import Stepping, ignore

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

OWN_SAMPLER = "Give the loader a DistributedSampler of your own, also for one device (num_replicas=1, rank=0)"


class _BackwardReachedError(Exception):
    """Ends a step of manual optimisation before it can change a weight."""

    def __init__(self, loss: torch.Tensor) -> None:
        self.loss = loss


def _stop(loss: torch.Tensor, *args: object, **kwargs: object) -> None:
    raise _BackwardReachedError(loss)


def _loss(trainer: "Trainer", batch: Any) -> float:
    module = trainer.lightning_module
    numbers = [0] * (len(inspect.signature(type(module).training_step).parameters) > 2)
    with Changes() as changes:
        changes.shadow(module, "log", ignore)
        changes.shadow(module, "manual_backward", _stop)
        loggers = importlib.import_module(type(trainer.fit_loop).__module__.partition("loops")[0] + "loggers.logger")
        changes.assign(trainer, "loggers", [loggers.DummyLogger() for _ in trainer.loggers])
        # A step of manual optimisation may toggle its optimisers.
        for parameter in [] if module.automatic_optimization else module.parameters():
            changes.assign(parameter, "requires_grad", parameter.requires_grad)
        try:
            output = trainer.strategy.training_step(batch, *numbers)
        except _BackwardReachedError as reached:
            output = reached.loss
    return float(output["loss"] if isinstance(output, Mapping) else output)


def steps_of(trainer: "Trainer", loader: Any) -> Stepping:
    def collate(samples: list[Any]) -> Any:
        batch = trainer.precision_plugin.convert_input(loader.counting.collate(samples))
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    return Stepping(
        trainer.strategy.model,
        collate,
        loader.counting.candidates(loader.dataset),
        lambda batch, whole: _loss(trainer, batch),
        divided_loss=None,
        divisors=[1],  # Lightning's own is the accumulation, which may change between epochs.
        ranks=trainer.world_size,
        has_workers=loader.num_workers > 0,
        counts_labels=False,
        state=[getattr(loader.counting.collate, "__dict__", None)],
    )


def order_doubts(trainer: "Trainer", loader: Any) -> Iterator[str]:
    ranks, micro_batches = trainer.world_size, trainer.accumulate_grad_batches
    if loader.has_new_sampler:
        yield f"Lightning orders the samples in another way on several devices. {OWN_SAMPLER}"
    if ranks > 1 and isinstance(loader.dataset, IterableDataset):
        yield "each rank reads an iterable data set by itself"
    yield from order.doubts(loader, loader.batch_sampler, micro_batches, ranks, trainer.max_steps)
