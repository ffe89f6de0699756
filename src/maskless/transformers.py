"""Makes a run of Hugging Face's `Trainer`, or of a subclass, independent of its layout. See docs/trainers.md."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn
from transformers import Trainer, TrainerCallback

from maskless.torch._keyed.features import Contents
from maskless.torch._probe.restoring import Changes
from maskless.torch._probe.trees import tensors_of
from maskless.torch._sites.leftovers import class_drops
from maskless.torch._trainers.check import check, warn_of_layout, warn_unchecked
from maskless.torch._trainers.in_transformers import check_set_up, order_doubts, steps_of
from maskless.torch._trainers.loaders import Counting, collates, opened
from maskless.torch._trainers.losses import SUM, Weighing, log_weighing, terms_of
from maskless.torch._trainers.record import check_resume
from maskless.torch._trainers.rehearsal import ignore
from maskless.torch._trainers.run import Run, ensure_patched, given_options, without_foreign_wrappers

__all__ = ["reproducible"]

_Trainer = TypeVar("_Trainer", bound=Trainer)
_RECORD = "maskless"  # This names our entry among the callbacks' states in trainer_state.json.


def _with_losses(trainer: Trainer, model: nn.Module) -> nn.Module:
    """Adds the losses of sentence-transformers that have dropout of their own, such as a decoder's."""
    loss, own = getattr(trainer, "loss", None), set(model.modules())
    losses = [each for each in (loss.values() if isinstance(loss, dict) else [loss]) if isinstance(each, nn.Module)]
    drops = any(class_drops(type(part)) for each in losses for part in each.modules() if part not in own)
    return nn.ModuleList([model, *losses]) if drops else model


def _new_run(trainer: Trainer, wrapped: Any, options: dict[str, Any]) -> Run:
    check_set_up(trainer)
    model = without_foreign_wrappers(wrapped, trainer.model)
    return Run(_with_losses(trainer, model), model, options, getattr(trainer.data_collator, "pad_token_id", None))


class _MicroBatch(NamedTuple):
    places: np.ndarray
    contents: Contents
    weight: float


class _KeyedSteps(TrainerCallback):
    """Takes the place of the methods with which a trainer makes its model, fetches a step's batches, and runs one."""

    def __init__(self, trainer: Trainer, options: dict[str, Any]) -> None:
        self._trainer, self.options = trainer, options
        self._own_step: Callable[..., torch.Tensor] = trainer.training_step
        self._own_fetch, self._own_init = trainer.get_batch_samples, trainer.call_model_init
        self._run: Run | None = None
        self._counting: Counting | None = None
        self._weighing: Weighing | None = None
        self._waiting, self._has_logged = deque[_MicroBatch](), False
        self._step, self._taken = -1, 0
        self._seed, self._earlier_steps = trainer.args.seed, 0

    def new_model(self, *args: Any, **kwargs: Any) -> nn.Module:
        """Patches it before accelerate wraps its `forward` for mixed precision."""
        ensure_patched(model := self._own_init(*args, **kwargs))
        self._earlier_steps = 0
        return model

    def on_train_begin(self, args: Any, state: Any, *_: object, train_dataloader: Any = None, **kwargs: object) -> None:
        self._run = self._counting = self._weighing = None
        self._loader, self._seed, self._step = train_dataloader, args.seed, -1
        record = {"seed": args.seed, "global_batch": self._trainer.get_total_train_batch_size(args)}
        if state.global_step:
            check_resume(self._trainer.model, stored := state.stateful_callbacks.get(_RECORD), record)
            self._seed, self._earlier_steps = (stored["seed"], stored["earlier_steps"]) if stored else (args.seed, 0)
        state.stateful_callbacks[_RECORD] = record | {"seed": self._seed, "earlier_steps": self._earlier_steps}
        if collates(train_dataloader):
            inner = getattr(train_dataloader, "base_dataloader", train_dataloader)
            self._counting = inner.collate_fn = Counting(inner)

    def on_train_end(self, args: Any, state: Any, *_: object, **kwargs: object) -> None:
        self._earlier_steps += state.global_step  # The same model gets new masks if it is trained again.
        self._run = self._counting = self._loader = None

    def _started(self, first: Any, samples: int | None) -> Run:
        trainer = self._trainer
        if isinstance(first, list) and not tensors_of(first):
            raise ValueError(
                "trainer's batches must be collated, got a list of raw samples. Trainers that generate their own "
                "samples are not supported"
            )
        run = _new_run(trainer, trainer.model_wrapped, self.options)
        trainer.model_wrapped.train()
        if self._counting is None or samples is None:
            warn_unchecked(run, "its batches do not come from a collator of accelerate's DataLoader")
            return run
        getattr(trainer.optimizer, "train", ignore)()  # A schedule-free optimiser moves the weights as it starts.
        self._weighing = check(run, steps_of(trainer, self._loader, self._counting, self._own_step, self._own_fetch))
        for doubt in order_doubts(trainer, self._loader):
            warn_of_layout(run, doubt)
        return run

    def _plan(self, batches: Sequence[tuple[Any, int | None]]) -> None:
        """Gives each micro-batch its places and its weight. Accelerate deals out batches to the ranks in turn."""
        run = self._run = self._run or self._started(*batches[0])
        accelerator, weighing = self._trainer.accelerator, self._weighing
        if self._step != (step := self._earlier_steps + self._trainer.state.global_step):
            self._step, self._taken = step, 0
        contents = [run.contents_of(*batch) for batch in batches]
        terms = [terms_of(weighing.kind, batch, samples or 0) if weighing else 0 for batch, samples in batches]
        sizes = torch.tensor([[[own.count for own in contents], terms]], device="cpu")
        if accelerator.num_processes > 1:
            sizes = accelerator.gather(sizes.to(accelerator.device)).cpu()
        counts, all_terms = sizes[:, 0].numpy(), max(1, int(sizes[:, 1].sum()))
        ends = self._taken + counts.T.cumsum().reshape(len(batches), -1)[:, accelerator.process_index]
        self._taken += counts.sum()
        for end, own, count in zip(ends, contents, terms, strict=True):
            share = 1 if weighing is None or weighing.kind == SUM else count / all_terms
            weight = weighing.divisor * accelerator.num_processes * share if weighing else 1
            self._waiting.append(_MicroBatch(np.arange(end - own.count, end), own, weight))

    def fetch(self, iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        counts = []

        def batches() -> Iterator[Any]:
            for delivered in iterator:
                batch, samples = opened(delivered)
                counts.append(samples)
                yield batch

        with Changes() as changes:
            if self._counting:
                changes.assign(self._counting, "is_on", True)
            fetched = self._own_fetch(batches(), *args, **kwargs)
        self._waiting.clear()
        if fetched[0]:
            are_counted = len(counts) == len(fetched[0])  # A subclass may join or split what it fetches.
            self._plan([(batch, counts[at] if are_counted else None) for at, batch in enumerate(fetched[0])])
        return fetched

    def step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        if not self._waiting:  # A subclass has a loop of its own.
            self._plan([(inputs, None)])
        places, contents, weight = self._waiting.popleft()
        if not model.training:  # The block goes by the modes that it finds.
            model.train()
        assert self._run is not None
        with Changes() as changes, self._run.micro_batch((self._seed % 2**64, self._step), places, contents):
            if self._weighing:  # The weight also makes up for a short last step.
                changes.assign(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
            if self._weighing is None or math.isclose(weight, 1):
                return self._own_step(model, inputs, *args, **kwargs)
            if not self._has_logged and accelerator.is_main_process:
                log_weighing(self._weighing.kind)
            self._has_logged, backward = True, accelerator.backward
            changes.shadow(accelerator, "backward", lambda loss, **options: backward(loss * weight, **options))
            return self._own_step(model, inputs, *args, **kwargs) * weight


def reproducible(
    trainer: _Trainer,
    *,
    folded: bool | Sequence[str] | None = None,
    batch_axis: int | Mapping[str, int] | None = None,
    unbatched: Sequence[str] | None = None,
) -> _Trainer:
    """Patch the trainer's model, and key its dropout by the seed, the step and each sample's place in the step.

    The masks are then the same with any gradient accumulation, number of devices or padding, and after a resume.
    The run checks that on three samples before its first weight changes.

    Args:
        trainer: A `Trainer` or a subclass, such as TRL's or sentence-transformers'. It is changed, and returned.
        folded: As in `keyed`. Unless one of these three is given, the check finds them.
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
        vars(trainer).update(training_step=steps.step, get_batch_samples=steps.fetch, call_model_init=steps.new_model)
    return trainer
