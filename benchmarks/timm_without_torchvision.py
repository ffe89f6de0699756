"""Imports timm's models with torchvision absent: PyPI's torchvision does not load beside a CPU-only build of torch.

Only timm's data loading, detection and feature extraction use it, and nothing here calls those.
"""

import sys
from unittest.mock import MagicMock

_PARTS = (
    "",
    ".ops",
    ".ops.misc",
    ".transforms",
    ".transforms.functional",
    ".datasets",
    ".models",
    ".models.feature_extraction",
)
_absent = {f"torchvision{part}": MagicMock(FrozenBatchNorm2d=type("Absent", (), {})) for part in _PARTS}
sys.modules.update(_absent)
try:
    import timm
finally:
    for _name in _absent:
        del sys.modules[_name]

__all__ = ["timm"]
