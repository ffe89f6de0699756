"""Makes PEFT's LoRA adapters on one input save one copy of it, and not a dropped tensor each.

Modules with hooks are left to save as torch does, since a hook could edit the dropped tensor through `.data`.
"""

import functools
from collections.abc import Iterator

from torch import Tensor, nn

from maskless.torch._fusion import products
from maskless.torch._fusion.parts import call_of
from maskless.torch._operations.elementwise import PLAIN_DROPOUT
from maskless.torch._patch.live import Function
from maskless.torch._patch.rebinding import rebind
from maskless.torch._runtime.draws import usual_draw
from maskless.torch._sites.catalogue import is_stock_forward
from maskless.torch._stand_ins import drops


def adapters_in(layer: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yields each adapter's dropout, and the linear layer after it."""
    children = dict(layer.named_children())
    dropouts, linears = children.get("lora_dropout"), children.get("lora_A")
    if isinstance(dropouts, nn.ModuleDict) and isinstance(linears, nn.ModuleDict):
        yield from ((module, linears[name]) for name, module in dropouts.items() if name in linears)


def replace_dropout(forward: Function) -> Function:
    rebound = rebind(forward)

    @functools.wraps(forward)
    def stand_in(self: nn.Dropout, input: Tensor) -> object:
        is_usual = products.can_remember((input,)) and call_of(self) == "dropout" and not self.inplace
        if not (is_usual and drops(input, self.p, self.training)):
            return rebound(self, input)
        return products.drop_and_remember(PLAIN_DROPOUT, input, usual_draw(float(self.p)), is_held=False)

    return stand_in if is_stock_forward(forward, "Dropout") else rebound


def replace_linear(forward: Function) -> Function:
    @functools.wraps(forward)
    def stand_in(self: nn.Linear, input: Tensor) -> object:
        is_usual = products.can_remember((input,)) and call_of(self) == "linear"
        out = products.linear(input, self.weight, self.bias) if is_usual else None
        return forward(self, input) if out is None else out

    return stand_in if is_stock_forward(forward, "Linear") else rebind(forward)
