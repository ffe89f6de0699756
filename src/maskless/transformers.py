"""Makes a run of Hugging Face's `Trainer`, or of a subclass, independent of its layout. See docs/trainers.md."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from transformers import Trainer, TrainerCallback

from maskless.torch._keyed.features import contents_of
from maskless.torch._sites.leftovers import class_drops
from maskless.torch._trainers.run import Run, given_options

__all__ = ["reproducible"]

_Trainer = TypeVar("_Trainer", bound=Trainer)
# TRL's batches for these have all chosen answers, and then all rejected ones.
_PAIRED = ("DPOTrainer", "RewardTrainer")


def _check_set_up(trainer: Trainer) -> None:
    if trainer.args.n_gpu > 1:
        raise ValueError(
            f"trainer must have one GPU for each process, got {trainer.args.n_gpu}, for which it would use "
            "nn.DataParallel. Start it with torchrun or `accelerate launch`"
        )
    if (size := trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size()) > 1:
        raise ValueError(f"trainer must give each rank samples of its own, got {size} ranks that share each sample")
    if trainer.args.neftune_noise_alpha:
        raise ValueError(
            "trainer must have no NEFTune noise, which depends on the batch, "
            f"got neftune_noise_alpha={trainer.args.neftune_noise_alpha}"
        )


def _with_losses(trainer: Trainer, model: nn.Module) -> nn.Module:
    """Adds the losses of sentence-transformers that have dropout of their own, such as a decoder's."""
    loss, own = getattr(trainer, "loss", None), set(model.modules())
    losses = [each for each in (loss.values() if isinstance(loss, dict) else [loss]) if isinstance(each, nn.Module)]
    drops = any(class_drops(type(part)) for each in losses for part in each.modules() if part not in own)
    return nn.ModuleList([model, *losses]) if drops else model


def _new_run(trainer: Trainer, model: Any, options: dict[str, Any]) -> Run:
    _check_set_up(trainer)
    return Run(_with_losses(trainer, model), model, options, getattr(trainer.data_collator, "pad_token_id", None))


class _KeyedSteps(TrainerCallback):
    """Takes the place of a trainer's `training_step`, and counts the samples of each step."""

    def __init__(self, trainer: Trainer, options: dict[str, Any]) -> None:
        self._trainer, self.options, self._taken = trainer, options, 0
        self._own_step: Callable[..., torch.Tensor] = trainer.training_step
        self._run: Run | None = None

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._run = None  # With `model_init`, each call of `train` has a new model.

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self._taken = 0

    def _places(self, count: int) -> np.ndarray:
        """Accelerate deals out a step's batches to the ranks in turn."""
        accelerator, counts = self._trainer.accelerator, [count]
        if accelerator.num_processes > 1:
            counts = accelerator.gather(torch.tensor(counts, device=accelerator.device)).tolist()
        first = self._taken + sum(counts[: accelerator.process_index])
        self._taken += sum(counts)
        return np.arange(first, first + count)

    def step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        trainer, self._run = self._trainer, self._run or _new_run(self._trainer, model, self.options)
        if (contents := contents_of(inputs, self._run.pad_token)) is None:
            raise ValueError(
                f"trainer's batches must hold tensors, got {type(inputs).__name__}. Trainers that generate their own "
                "samples are not supported"
            )
        views = 2 if any(each.__name__ in _PAIRED for each in type(trainer).__mro__) else 1
        places = self._places(max(1, contents.count // views))
        if not model.training:  # The block goes by the modes that it finds.
            model.train()
        with self._run.micro_batch((trainer.args.seed % 2**64, trainer.state.global_step), places, contents):
            return self._own_step(model, inputs, *args, **kwargs)


def reproducible(
    trainer: _Trainer,
    *,
    folded: bool | Sequence[str] | None = None,
    batch_axis: int | Mapping[str, int] | None = None,
    unbatched: Sequence[str] | None = None,
) -> _Trainer:
    """Patch the trainer's model, and key its dropout by the seed, the step and each sample's place in the step.

    The masks are then the same with any gradient accumulation, number of devices or padding, and after a resume.

    Args:
        trainer: A `Trainer` or a subclass, such as TRL's or sentence-transformers'. It is changed, and returned.
        folded: As in `keyed`. Unless one of these three is given, two short runs in the first step find them.
        batch_axis: As in `keyed`.
        unbatched: As in `keyed`.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, got {type(trainer).__name__}")
    options = given_options(folded, batch_axis, unbatched)
    earlier = next((each for each in trainer.callback_handler.callbacks if isinstance(each, _KeyedSteps)), None)
    _new_run(trainer, trainer.model, options)  # Errors come now, and not after the data has been loaded.
    if earlier is not None:
        earlier.options = options
    else:
        trainer.add_callback(steps := _KeyedSteps(trainer, options))
        vars(trainer)["training_step"] = steps.step
    return trainer
