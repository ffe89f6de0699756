"""What the package's extras install."""

import tomllib
from pathlib import Path


def test_the_gpu_extra_leaves_triton_to_torch():
    """ROCm's torch depends on `triton-rocm`, whose files PyPI's `triton` would overwrite."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    assert extras["gpu"] == extras["torch"]
