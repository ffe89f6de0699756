"""Finds torch's records of activation checkpoints, and makes them refuse to recompute with other masks.

A reentrant checkpoint's record is its autograd node. Like torch's, the `CheckpointFunction` of DeepSpeed 0.20 and of
Megatron Core 0.16 keeps what it recomputes there as `run_function`.
"""

import gc
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch.autograd.function import BackwardCFunction

from maskless.torch._internals import may_be_checkpointed, pack_hook, running_node_number

Check = Callable[[], None]  # It raises if a recomputation would go wrong.
_MODULE = "torch.utils.checkpoint"
_RECOMPUTING_FIELDS = ("recompute_fn", "run_function")
_IDLE_COUNTS: list[int] = []  # The records' classes had this many references when no record existed.
_HAS_COUNTS = not sysconfig.get_config_var("Py_GIL_DISABLED")  # Without the GIL, objects are not counted.


def checkpoint_of(hook: Callable[..., object]) -> tuple[object, bool]:
    """Returns the record of the checkpoint that set this pack hook, or None, and whether it is recomputing."""
    hook = inspect.unwrap(hook)
    if getattr(hook, "__module__", None) != _MODULE:
        return None, False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents if "frame" in cells else None, False


def _records_on_the_stack() -> Iterator[tuple[Any, bool]]:
    """Yields each from the innermost, and whether it is recomputing."""
    for frame, _ in traceback.walk_stack(None):
        name = frame.f_code.co_name
        if name in ("forward", "backward") and hasattr(node := frame.f_locals.get("ctx"), "run_function"):
            yield node, name == "backward"
        elif frame.f_globals.get("__name__") == _MODULE:
            if name == "unpack_hook":
                yield frame.f_locals["frame"], True
            elif steps := getattr(frame.f_locals.get("gen"), "gi_frame", None):
                yield steps.f_locals["new_frame"], False


def _all_records() -> list[object]:
    """A search of the heap takes about 40 ms. Each record refers to its class, so counts show when none is needed."""
    classes = [each for each in BackwardCFunction.__subclasses__() if "checkpoint" in each.__name__.lower()]
    if module := sys.modules.get(_MODULE):
        classes.append(module._CheckpointFrame)
    if (counts := list(map(sys.getrefcount, classes))) == _IDLE_COUNTS:
        return []
    records = [each for each in gc.get_referrers(*classes) if type(each) in classes]
    if _HAS_COUNTS and not records:
        _IDLE_COUNTS[:] = counts
    return records


def _add_check(record: object, check: Check) -> None:
    fields = vars(record)
    name = next((each for each in _RECOMPUTING_FIELDS if each in fields), None)
    if name is None or check in (checks := fields.setdefault("maskless_checks", [])):
        return
    recompute = fields[name]

    def checked(*args: object, **kwargs: object) -> object:
        check()
        return recompute(*args, **kwargs)

    checks.append(check)
    fields[name] = checked


def before_any_recomputation(check: Check) -> None:
    """Has every checkpoint whose first run has begun call `check` before it recomputes."""
    for record in _all_records():
        _add_check(record, check)


def before_recomputation(check: Check) -> None:
    """Has the checkpoints around the running code, if there are any, call `check` before they recompute it."""
    if not may_be_checkpointed():
        return
    hook = pack_hook()  # FSDP2's checkpoints start in a module's hook, and so are not on the stack.
    for record, is_recomputing in (*([checkpoint_of(hook)] if hook else []), *_records_on_the_stack()):
        if record is not None and not is_recomputing:
            _add_check(record, check)


def recomputes_without(check: Check) -> bool:
    """Tells whether a checkpoint is recomputing, whose first run did not ask for this check."""
    running = () if running_node_number() is None else _records_on_the_stack()
    record = next((record for record, is_recomputing in running if is_recomputing), None)
    return record is not None and check not in getattr(record, "maskless_checks", ())
