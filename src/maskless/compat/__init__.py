"""Provides the dropout interfaces of five C++ libraries, on NumPy arrays and torch tensors. See docs/compat.md."""

from maskless.compat import deepspeed, etl, lightseq, paddle, xetla

__all__ = ["deepspeed", "etl", "lightseq", "paddle", "xetla"]
