"""Makes a run of Lightning's `Trainer` independent of its layout. See docs/trainers.md."""

import contextlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from maskless._core.mask import check_int
from maskless.torch._keyed.features import Contents, contents_of
from maskless.torch._trainers.run import Run, ensure_patched, given_options

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["Reproducible"]

# Lightning is published under two names, and the `Trainer` of each takes only callbacks of its own.
_PACKAGES = [
    each for each in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(each.split(".")[0])
]
_CALLBACKS: Any = [importlib.import_module(each).Callback for each in _PACKAGES or ["lightning.pytorch"]]


class Reproducible(*_CALLBACKS):  # type: ignore[misc]
    """Patches the module, and keys its dropout by the seed, the step and each sample's place in the step.

    The masks are then the same with any gradient accumulation, number of devices or padding, and after a resume.

    Args:
        seed: By default, torch's seed on the first rank when fitting starts. Checkpoints hold it.
        batch_size: A function that counts the samples of a batch. By default that is the length of its first tensor.
        folded: As in `keyed`. Unless one of these three is given, they are found for Hugging Face's models.
        batch_axis: As in `keyed`.
        unbatched: As in `keyed`.
    """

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
        self._options, self._opened = given_options(folded, batch_axis, unbatched), contextlib.ExitStack()
        self._run: Run | None = None
        self._step, self._taken = -1, 0

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed = state_dict["seed"]

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self.seed = trainer.strategy.broadcast(torch.initial_seed() if self.seed is None else self.seed)
        self._step = -1

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._run is None or ensure_patched(pl_module):  # Fine-tuning may add modules between epochs.
            self._run = Run(pl_module, None, self._options, None)

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        self._opened.close()
        self._run = self._run or Run(pl_module, None, self._options, None)
        if self._batch_size is not None:
            contents: Contents | None = Contents(check_int("batch_size(batch)", self._batch_size(batch), 1, 2**32))
        else:
            contents = contents_of(batch)
        if contents is None:
            raise ValueError(f"a batch must hold a tensor, or batch_size must count it, got {type(batch).__name__}")
        if self._step != trainer.global_step:
            self._step, self._taken = trainer.global_step, 0
        # A distributed sampler deals out the samples to the ranks in turn.
        sharing = trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        places = (self._taken + np.arange(contents.count)) * sharing["num_replicas"] + sharing["rank"]
        self._taken += contents.count
        assert self.seed is not None
        self._opened.enter_context(self._run.micro_batch((self.seed, self._step), places, contents))

    def on_train_batch_end(self, *args: object, **kwargs: object) -> None:
        self._opened.close()

    # A module that ends an epoch from `on_train_batch_start` leaves the batch without an end.
    on_validation_start = on_train_epoch_end = on_train_batch_end

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._run = None

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        self._run = None
        self._opened.__exit__(type(exception), exception, exception.__traceback__)
