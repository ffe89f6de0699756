"""Knows the settings and the step of Hugging Face's `Trainer`, as far as the check needs them."""

import functools
from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, IterableDatasetShard
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import Trainer

from maskless.torch._probe.restoring import CONTAINERS, Changes
from maskless.torch._trainers import order
from maskless.torch._trainers.loaders import Counting
from maskless.torch._trainers.rehearsal import Stepping, ignore


def check_set_up(trainer: Trainer) -> None:
    args = trainer.args
    if args.n_gpu > 1:
        raise ValueError(
            f"trainer must have one GPU for each process, got {args.n_gpu}, for which it would use "
            "nn.DataParallel. Start it with torchrun or `accelerate launch`"
        )
    given = trainer._train_batch_size * args.gradient_accumulation_steps * args.world_size
    if (size := given // trainer.get_total_train_batch_size(args)) > 1:
        raise ValueError(f"trainer must give each rank samples of its own, got {size} ranks that share each sample")
    if args.neftune_noise_alpha:
        raise ValueError(
            "trainer must have no NEFTune noise, which depends on the batch, "
            f"got neftune_noise_alpha={args.neftune_noise_alpha}"
        )
    if _sampling_of(trainer) == "batch_rebalance":
        raise ValueError(
            "trainer must put a step's samples in one order in every layout, got "
            "train_sampling_strategy='batch_rebalance'. Use 'random'"
        )


def _sampling_of(trainer: Trainer) -> str:
    is_grouped = getattr(trainer.args, "group_by_length", False)  # This is the option's name in transformers 4.
    return getattr(trainer.args, "train_sampling_strategy", "group_by_length" if is_grouped else "random")


def order_doubts(trainer: Trainer, loader: Any) -> Iterator[str]:
    ranks, batches, multiple = trainer.args.world_size, loader.batch_sampler, 1
    if isinstance(batches, BatchSamplerShard):
        if batches.even_batches and batches.batch_size and not batches.drop_last:
            multiple = batches.batch_size * ranks
        batches = batches.batch_sampler
    elif ranks > 1 and type(loader) is not DataLoaderDispatcher and type(loader.dataset) is not IterableDatasetShard:
        yield "its ranks do not take the batches of one loader in turn. Leave dispatch_batches as it is"
    if ranks > 1 and _sampling_of(trainer) == "group_by_length":
        yield "samples are grouped by length within one rank's batch size. Sample at random"
    micro_batches = trainer.args.gradient_accumulation_steps
    yield from order.doubts(loader, batches, micro_batches, ranks, trainer.state.max_steps, multiple)


def _loss(trainer: Trainer, step: Any, fetch: Any, batch: Any, whole: Any, is_alone: bool = True) -> float:
    args = trainer.args
    with Changes() as changes:
        changes.assign(args, "average_tokens_across_devices", False)
        labels = fetch(iter([whole]), 1, args.device)[1]
        if is_alone:
            changes.assign(args, "gradient_accumulation_steps", 1)
        else:
            changes.undo()
        for name, value in vars(trainer).items():
            if isinstance(value, int | float | Tensor):  # Subclasses count tokens in attributes.
                changes.shadow(trainer, name, value)
        changes.shadow(trainer, "current_gradient_accumulation_steps", args.gradient_accumulation_steps)
        changes.shadow(trainer, "log", ignore)
        changes.shadow(trainer.accelerator, "backward", ignore)
        return float(step(trainer.model_wrapped, batch, labels))


def steps_of(trainer: Trainer, loader: Any, counting: Counting, step: Any, fetch: Any) -> Stepping:
    """`step` and `fetch` are the trainer's own `training_step` and `get_batch_samples`."""
    args, remedies = trainer.args, {}
    tokenizer = getattr(trainer.data_collator, "tokenizer", None)
    if getattr(tokenizer, "padding_side", None) == "left":
        pad_on_the_right = functools.partial(Changes.assign, owner=tokenizer, name="padding_side", value="right")
        remedies["set the tokenizer's padding_side to 'right'"] = pad_on_the_right
    # Subclasses keep their metrics in containers. Other objects, such as callbacks, may be another thread's.
    own = [value for name, value in vars(trainer).items() if "dataset" not in name]
    metrics = [value for value in own if isinstance(value, (*CONTAINERS, Tensor))]
    dataset = loader.dataset.dataset if type(loader.dataset) is IterableDatasetShard else loader.dataset
    return Stepping(
        trainer.model_wrapped,
        lambda samples: send_to_device(counting.collate(samples), args.device),
        counting.candidates(dataset),
        functools.partial(_loss, trainer, step, fetch),
        functools.partial(_loss, trainer, step, fetch, is_alone=False),
        [over / times for over in (1, args.gradient_accumulation_steps) for times in (1, args.world_size)],
        args.world_size,
        has_workers=loader.num_workers > 0,
        counts_labels=True,
        state=[*metrics, trainer.state, getattr(trainer.data_collator, "__dict__", None)],
        remedies=remedies,
    )
