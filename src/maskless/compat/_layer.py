"""Holds what LightSeq's and DeepSpeed's layers share: a configuration, and a sequence of keys."""

import copy
import numbers
from typing import Any

from maskless._core.layout import Buffer
from maskless._core.mask import Draw, Key, check_p, scale_of, signed
from maskless._front.frameworks import is_tensor, loaded_torch
from maskless._front.rng import Rng, check_rng, key_from
from maskless.compat._buffers import fresh_key

# An odd step visits every stream. A step of 1 would give layers keyed by neighbouring streams each other's masks.
_STREAM_STEP = 0x9E3779B97F4A7C15


class Layer:
    """Its state is public objects and builtins alone, because pickles hold it."""

    def __init__(self, config: object, config_type: type, rng: Rng) -> None:
        if not isinstance(config, config_type):
            raise TypeError(f"config must be a {config_type.__module__}.Config, got {config!r}")
        check_rng(rng)
        self._config: Any = copy.copy(config)
        self._rng = loaded_torch().cat([rng.reshape(-1), rng.new_zeros(1)])[:2] if is_tensor(rng) else rng
        self._draws = 0

    def has_dropout(self) -> bool:
        return self._ratio() > 0

    def set_training_mode(self, training: bool) -> None:
        self._config.training = bool(training)

    def _ratio(self) -> float:
        return check_p(self._config.ratio, "ratio") if self._config.training else 0.0

    def _next_draw(self, buffer: Buffer) -> Draw:
        """Returns the next draw. The caller counts it in `_draws` once it has been used."""
        ratio = self._ratio()
        return Draw(self._next_key(buffer) if ratio else None, ratio, scale_of(ratio))

    def _next_key(self, buffer: Buffer) -> object:
        if self._rng is None:
            return fresh_key(buffer)
        if is_tensor(self._rng):
            key = loaded_torch().clone(self._rng)
            key[1] += signed(self._draws * _STREAM_STEP)
            return key
        key = key_from(self._rng)
        if isinstance(self._rng, Key | numbers.Integral):
            return key[0], (key[1] + self._draws * _STREAM_STEP) % 2**64
        return key
