"""`patch` and `unpatch`."""

import inspect
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from maskless.torch._family import drop_path
from maskless.torch._takeover import adapter_dropout, run_taken_over

_ATTRIBUTE = "_maskless_forward"
_DROPOUT_MODULE = nn.modules.dropout._DropoutNd


@dataclass
class PatchReport:
    """By module name: `taken` gives the kind of dropout taken over there, and `left` the reason why it was not."""

    taken: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = []
        for title, entries in (("Taken over", self.taken), ("Left to torch", self.left)):
            names = defaultdict(list)
            for name, description in entries.items():
                names[description].append(name or "the model itself")
            lines.append(f"{title}:" if names else f"{title}: nothing found")
            lines += [
                f"  {len(found)} x {what} ({found[0]}{', ...' * (len(found) > 1)})" for what, found in names.items()
            ]
        lines.append("Any other call of torch's dropout functions in a module's forward is taken over as it happens.")
        return "\n".join(lines)


class _PatchedForward:
    """Stands in a module's `forward` attribute. Pickles hold its attributes: add none without a default."""

    def __init__(self, module: nn.Module, role: str) -> None:
        self.module, self.role, self.enabled = module, role, True
        self.replaced = vars(module).get("forward")

    @property
    def original(self) -> Any:
        # Not a bound method: after a graph break, Dynamo would look that up on the module again, and find us.
        return partial(type(self.module).forward, self.module) if self.replaced is None else self.replaced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module
        if not self.enabled:
            return self.original(*args, **kwargs)
        if module.training and self.role and len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor):
            if self.role == "drop path":
                return drop_path(args[0], module.drop_prob, True, module.scale_by_keep)
            if module.p > 0 and not module.inplace:
                return adapter_dropout(args[0], module.p)
        return run_taken_over(module.training, self.original, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.original)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__"):
            return getattr(type(self.module).forward, name)
        raise AttributeError(name)


_PatchedForward.__module__ = PatchReport.__module__ = "maskless.torch"


def _role(name: str, module: nn.Module) -> str:
    """Two kinds of module get a forward of ours; the rest run their own."""
    kind = type(module)
    if "forward" in vars(module):
        return ""
    if kind.__name__ == "DropPath" and kind.__module__.startswith("timm."):
        return "drop path"
    return "adapter" if kind is nn.Dropout and "lora_dropout" in name.split(".") else ""


def _is_inert(module: nn.Module) -> bool:
    """Whether the module's own forward is known to call none of torch's dropout functions."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict) and type(module).forward is nn.Module.forward:
        return True
    is_stock = type(module).__module__.startswith(("torch.nn.modules.", "maskless.")) and "forward" not in vars(module)
    is_dropout = isinstance(module, _DROPOUT_MODULE) and not type(module).__module__.startswith("maskless.")
    return is_stock and not is_dropout and next(module.children(), None) is None


def _describe(report: PatchReport, name: str, module: nn.Module, role: str) -> None:
    kind = type(module).__name__
    rates = [key for key, value in vars(module).items() if "dropout" in key and type(value) is float and value > 0]
    if role:
        report.taken[name] = "drop path" if role == "drop path" else "LoRA dropout"
    elif isinstance(module, _DROPOUT_MODULE) or type(module).__module__.startswith("maskless."):
        report.taken[name] = f"{kind} module"
    elif isinstance(module, nn.RNNBase):
        if rates:
            report.left[name] = f"{kind}: its dropout is inside torch's C++ code"
    elif re.search("Attention$|Attn$", kind) and (
        rates or any(isinstance(each, nn.Dropout) for each in module.children())
    ):
        if all(parameter.is_cpu for parameter in module.parameters()):
            report.taken[name] = f"attention dropout in {kind}"
        else:
            report.left[name] = f"fused attention in {kind}: on a GPU, torch's flash kernel already stores no mask"
    elif re.search("Drop(out|Path|Block|Connect)|StochasticDepth", kind) and next(module.children(), None) is None:
        report.left[name] = f"{kind}: an unknown class, so any mask that it draws by itself stays its own"
    elif rates:
        report.taken[name] = f"functional dropout in {kind}"


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def patch(model: nn.Module) -> PatchReport:
    """Send the model's dropout to our kernels, in place, and report what was found. See docs/patch.md."""
    _check_model(model)
    report = PatchReport()
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            report.left[name] = "TorchScript: it runs no Python"
            continue
        is_wrapper = "_orig_mod" in module._modules  # from torch.compile
        if _ATTRIBUTE not in vars(module) and not is_wrapper and not _is_inert(module):
            vars(module)["forward"] = vars(module)[_ATTRIBUTE] = _PatchedForward(module, _role(name, module))
        _describe(report, name, module, vars(module)[_ATTRIBUTE].role if _ATTRIBUTE in vars(module) else "")
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`."""
    _check_model(model)
    for module in model.modules():
        patched: Any = vars(module).pop(_ATTRIBUTE, None)
        if patched is not None:
            patched.enabled = False  # for when another library has wrapped it since
            if "forward" in vars(module) and vars(module)["forward"] is patched:
                del vars(module)["forward"]
                if patched.replaced is not None:
                    vars(module)["forward"] = patched.replaced
