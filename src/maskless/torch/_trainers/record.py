"""Compares a run that resumes with what its checkpoint says of the first part."""

from collections.abc import Mapping

from torch import nn

from maskless.torch._warnings import warn_once


def check_resume(model: nn.Module, stored: Mapping[str, object] | None, now: Mapping[str, object]) -> None:
    if stored is None:
        changes = ["the checkpoint has no record of a reproducible run, so its steps may have had other masks"]
    else:
        changed = [name for name, value in now.items() if stored.get(name) not in (None, value)]
        changes = [f"its {name.replace('_', ' ')} was {stored[name]}, and is now {now[name]}" for name in changed]
    if changes:
        warn_once(model, "resume", f"this run will differ from one that was not interrupted: {', and '.join(changes)}")
