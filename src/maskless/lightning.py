"""Makes a run of Lightning's `Trainer` independent of its layout. See docs/trainers.md."""

import contextlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import RandomSampler

from maskless._core.mask import check_int
from maskless.torch._keyed.features import Contents
from maskless.torch._keyed.survey import is_unpatched
from maskless.torch._probe.restoring import Changes
from maskless.torch._trainers.check import check, warn_of_layout, warn_unchecked
from maskless.torch._trainers.in_lightning import OWN_SAMPLER, order_doubts, steps_of
from maskless.torch._trainers.loaders import CountedLoader, collates
from maskless.torch._trainers.losses import SUM, Weighing, log_weighing
from maskless.torch._trainers.record import check_resume
from maskless.torch._trainers.run import Run, ensure_patched, given_options
from maskless.torch._warnings import warn_once

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["Reproducible"]

# Lightning is published under two names, and the `Trainer` of each takes only callbacks of its own.
_PACKAGES = [
    each for each in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(each.split(".")[0])
]
_CALLBACKS: Any = [importlib.import_module(each).Callback for each in _PACKAGES or ["lightning.pytorch"]]


def _other_weigher(trainer: "Trainer") -> str | None:
    if not trainer.lightning_module.automatic_optimization:
        return "its manual optimisation"
    return "its strategy" if trainer.strategy.handles_gradient_accumulation else None


class _Fit:
    """Holds all of one `fit` that a checkpoint need not."""

    def __init__(self, trainer: "Trainer") -> None:
        self.changes, self.opened = Changes(), contextlib.ExitStack()
        self.run: Run | None = None
        self.weighing: Weighing | None = None
        self.sizes: list[int] = []  # These count the samples of the step's micro-batches so far.
        self.rows_per_sample: float | None = None
        self.has_logged = False
        prepare = trainer._data_connector._prepare_dataloader

        def counted(given: Any, *args: Any, **kwargs: Any) -> Any:
            loader = prepare(given, *args, **kwargs)
            return CountedLoader(loader, loader is not given) if trainer.training and collates(loader) else loader

        self.changes.shadow(trainer._data_connector, "_prepare_dataloader", counted)

    def kind_to_weigh(self, trainer: "Trainer") -> str | None:
        """Returns the kind of the loss, if the weights of its micro-batches are ours to choose."""
        return self.weighing.kind if self.weighing and self.sizes and not _other_weigher(trainer) else None

    def doubt_other_weigher(self, trainer: "Trainer") -> None:
        """A sum needs no weights on one rank, and a mean none in one micro-batch. No rehearsal shows any others."""
        if self.run and self.weighing and (weigher := _other_weigher(trainer)):
            is_divided = self.weighing.kind != SUM or trainer.lightning_module.automatic_optimization
            if (is_divided and len(self.sizes) > 1) or (self.weighing.kind == SUM and trainer.world_size > 1):
                warn_unchecked(self.run, f"{weigher} weighs the parts of a step, whose loss is a {self.weighing.kind}")

    def log_once(self, trainer: "Trainer", kind: str) -> None:
        if not self.has_logged and trainer.is_global_zero:
            log_weighing(kind)
        self.has_logged = True


class Reproducible(*_CALLBACKS):  # type: ignore[misc]
    """Patches the module, and keys its dropout by the seed, the step and each sample's place in the step.

    The masks are then the same with any gradient accumulation, number of devices or padding, and after a resume.
    The run checks that on three samples before its first weight changes.

    Args:
        seed: By default, torch's seed on the first rank when fitting starts. Checkpoints hold it.
        batch_size: A function that counts the samples of a batch, for a loader that does not collate them.
        folded: As in `keyed`. Unless one of these three is given, the check finds them.
        batch_axis: As in `keyed`.
        unbatched: As in `keyed`.
    """

    _fit: _Fit | None = None
    _stored: dict[str, Any] | None = None
    _earlier_steps = 0
    _global_batch: int | None = None

    def __init__(
        self,
        seed: int | None = None,
        *,
        batch_size: Callable[[Any], int] | None = None,
        folded: bool | Sequence[str] | None = None,
        batch_axis: int | Mapping[str, int] | None = None,
        unbatched: Sequence[str] | None = None,
    ) -> None:
        if batch_size is not None and not callable(batch_size):
            raise TypeError(f"batch_size must be a function of a batch, got {batch_size!r}")
        self.seed, self._batch_size = None if seed is None else check_int("seed", seed), batch_size
        self._options, self._step, self._taken = given_options(folded, batch_axis, unbatched), -1, 0

    def __getstate__(self) -> dict[str, Any]:
        """Some libraries put their callbacks into checkpoints. Lightning gives each the module's ways to log."""
        return {name: value for name, value in vars(self).items() if name not in ("_fit", "log", "log_dict")}

    def state_dict(self) -> dict[str, Any]:
        counts = {"step": self._step, "taken": self._taken, "earlier_steps": self._earlier_steps}
        return {"seed": self.seed, "global_batch": self._global_batch, **counts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed, self._stored = state_dict["seed"], state_dict

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if stage != "fit":
            return
        if getattr(pl_module, "_compiler_ctx", None) and is_unpatched(pl_module):
            raise ValueError(
                f"a module that drops in its own methods must be patched before it is compiled, got a compiled "
                f"{type(pl_module).__name__}. Call maskless.torch.patch(module) before torch.compile(module)"
            )
        self._fit, self._stored = _Fit(trainer), None

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if stage == "fit" and self._fit:
            self._fit.changes.undo()
            self._fit = None

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        sharing = trainer.distributed_sampler_kwargs or {"num_replicas": 1}
        if (size := trainer.world_size // sharing["num_replicas"]) > 1:
            raise ValueError(f"trainer must give each rank samples of its own, got {size} ranks that share each sample")
        self.seed = trainer.strategy.broadcast(torch.initial_seed() if self.seed is None else self.seed)
        if (fit := self._fit) and not pl_module.automatic_optimization:  # Its count of steps may stand still.
            fit.changes += [
                own.register_step_post_hook(lambda *_: fit.sizes.clear()).remove for own in trainer.optimizers
            ]
        loader = trainer.train_dataloader
        size = getattr(loader, "batch_size", None)
        self._global_batch = size and size * trainer.accumulate_grad_batches * trainer.world_size
        if trainer.ckpt_path:
            check_resume(pl_module, self._stored, {"global_batch": self._global_batch})
            stored = self._stored or {}
            self._step, self._taken = stored.get("step", -1), stored.get("taken", 0)
            # Without Lightning's own optimisers its count of steps stays 0, and then only `taken` tells batches apart.
            self._earlier_steps = stored.get("earlier_steps", 0 if trainer.global_step else trainer.current_epoch)
            if isinstance(getattr(loader, "sampler", None), RandomSampler):
                warn_once(pl_module, "resume", f"a resumed run shuffles its samples in another way. {OWN_SAMPLER}")
        elif self._earlier_steps + trainer.global_step <= self._step:  # A second fit gets new masks.
            self._earlier_steps = self._step + 1 - trainer.global_step

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if ensure_patched(pl_module) and self._fit:  # Fine-tuning may add modules between epochs.
            self._fit.run = None

    def _started(self, trainer: "Trainer", fit: _Fit, samples: int | None) -> Run:
        run, loader = Run(trainer.lightning_module, None, self._options, None), trainer.train_dataloader
        if samples is None:
            warn_unchecked(run, "its batches do not come from the collator of one DataLoader")
            return run
        fit.weighing = check(run, steps_of(trainer, loader))
        for doubt in order_doubts(trainer, loader):
            warn_of_layout(run, doubt)
        return run

    def _places(self, trainer: "Trainer", fit: _Fit, contents: Contents, samples: int) -> np.ndarray:
        """A distributed sampler deals out the samples to the ranks in turn."""
        ranks, rows = trainer.world_size, contents.count / samples
        if ranks == 1:
            self._taken += contents.count
            return np.arange(self._taken - contents.count, self._taken)
        fit.rows_per_sample = fit.rows_per_sample or trainer.strategy.broadcast(rows)
        if rows != fit.rows_per_sample or contents.count % samples or (contents.is_packed and rows != 1):
            raise ValueError(
                f"on several devices each sample must be one sequence, or equally many rows, got {contents.count} in "
                f"{samples} samples. Let the collator do any packing"
            )
        first, self._taken = self._taken, self._taken + contents.count * ranks
        dealt, within = np.divmod(np.arange(contents.count), int(rows))
        return first + (dealt * ranks + trainer.global_rank) * int(rows) + within

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        fit, loader = self._fit, trainer.train_dataloader
        assert fit is not None
        assert self.seed is not None
        fit.opened.close()
        samples = loader.next_count() if type(loader) is CountedLoader else None
        run = fit.run = fit.run or self._started(trainer, fit, samples)
        if self._batch_size is not None and not run.is_checked:
            contents = Contents(samples := check_int("batch_size(batch)", self._batch_size(batch), 1, 2**32))
        else:
            contents = run.contents_of(batch, samples)
        if self._step != (step := self._earlier_steps + trainer.global_step):
            self._step, self._taken = step, 0
            fit.sizes.clear()
        fit.sizes.append(samples or contents.count)
        fit.doubt_other_weigher(trainer)
        places = self._places(trainer, fit, contents, fit.sizes[-1])
        fit.opened.enter_context(run.micro_batch((self.seed, self._step), places, contents))

    def on_before_backward(self, trainer: "Trainer", pl_module: "LightningModule", loss: torch.Tensor) -> None:
        """Weighs a mean against the step's first, since the sizes of those to come are not known."""
        if (fit := self._fit) and (kind := fit.kind_to_weigh(trainer)):
            divisor = trainer.accumulate_grad_batches * trainer.world_size
            if (weight := divisor if kind == SUM else fit.sizes[-1] / fit.sizes[0]) != 1:
                fit.log_once(trainer, kind)
                loss.register_hook(lambda gradient: gradient * weight)

    def on_before_optimizer_step(self, trainer: "Trainer", pl_module: "LightningModule", optimizer: Any) -> None:
        if not (fit := self._fit) or (kind := fit.kind_to_weigh(trainer)) in (None, SUM):
            return
        if (weight := trainer.accumulate_grad_batches * fit.sizes[0] / sum(fit.sizes)) != 1:
            fit.log_once(trainer, kind)
            for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                if parameter.grad is not None:
                    parameter.grad.mul_(weight)

    def on_train_batch_end(self, trainer: "Trainer", pl_module: "LightningModule", *_: object, **__: object) -> None:
        if self._fit:
            self._fit.opened.close()

    # A module that ends an epoch from `on_train_batch_start` leaves the batch without an end.
    on_validation_start = on_train_epoch_end = on_train_batch_end

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        if fit := self._fit:
            self.teardown(trainer, pl_module, "fit")
            fit.opened.__exit__(type(exception), exception, exception.__traceback__)
