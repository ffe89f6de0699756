"""What the GPU benchmark races, in bfloat16. The device "cpu" gets tiny sizes, for Triton's interpreter."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import maskless.torch as ml
from measuring import OURS, Contenders, P, both_ways, leaves

BF16 = torch.bfloat16
_TITLES = {"llama": "Llama with LoRA", "bert": "BERT-base", "gpt2": "GPT-2"}


class Case(NamedTuple):
    name: str
    contenders: Contenders  # the first is the baseline
    tables: dict[str, int] = {}  # noqa: RUF012  (of block shapes that a sweep varies, each with the size that picks an entry)
    is_model: bool = False


def _compiled(function: Any, device: str) -> Any:
    return torch.compile(function, dynamic=False, backend="eager" if device == "cpu" else "inductor")


def dropout(device: str) -> Iterator[Case]:
    for size in [1000] if device == "cpu" else [2**17, 2**22, 2**27]:
        x = torch.randn(size, dtype=BF16, device=device)
        contenders = {"copy": partial(torch.empty_like(x).copy_, x), OURS: partial(ml.dropout, x, P)}
        yield Case(
            f"dropout of {size:,}, forward",
            contenders | {"torch": partial(F.dropout, x, P)},
            {"flat": 0} if size >= 2**27 else {},
        )
    rows, width = (16, 64) if device == "cpu" else (16384, 4096)
    dy, *inputs = leaves(BF16, (rows, 16), (rows, width), (16, width), device=device)
    functions = {
        "no dropout": F.linear,
        OURS: partial(ml.dropout_linear, p=P),
        "torch": lambda x, w: F.linear(F.dropout(x, P), w),
    }
    yield Case(
        f"`dropout_linear`, {rows, width} to rank 16",
        both_ways(functions, inputs, dy),
        {"linear forward": 32, "linear backward": 32},
    )


def fusions(width: int, device: str) -> Iterator[Case]:
    shape = (8, width // 64) if device == "cpu" else (16384, width)
    row, norm = shape[1:], {"norm": width, "norm backward": width}
    operations = {
        "bias_dropout_add": ([shape, row, shape], lambda x, b, r: F.dropout(x + b, P) + r, {"elementwise": width}),
        "bias_act_dropout": ([shape, row], lambda x, b: F.dropout(F.gelu(x + b), P), {}),
        "dropout_add_layer_norm": (
            [shape, shape, row, row],
            lambda x, r, w, b: F.layer_norm(F.dropout(x, P) + r, row, w, b),
            norm,
        ),
        "dropout_add_rms_norm": (
            [shape, shape, row],
            lambda x, r, w: F.rms_norm(F.dropout(x, P) + r, row, w, 1e-6),
            {},
        ),
        "softmax_dropout": ([shape], lambda x: F.dropout(x.softmax(-1), P), {"softmax": width}),
    }
    for name, (shapes, theirs, tables) in operations.items():
        ours = partial(getattr(ml, name), p=P, **({"activation": "gelu"} if name == "bias_act_dropout" else {}))
        dy, *inputs = leaves(BF16, shape, *shapes, device=device)
        functions = {"`torch.compile`": _compiled(theirs, device), OURS: ours, "torch": theirs}
        yield Case(f"`{name}` {shape}", both_ways(functions, inputs, dy), tables)


def _with_kernel(backend: SDPBackend, *inputs: torch.Tensor, **options: Any) -> torch.Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*inputs, **options)


def attention(shape: tuple[int, ...], kind: str, device: str) -> Iterator[Case]:
    """cuDNN's kernel rounds the rate to sixteenths, so it does not drop at this one."""
    batch, heads, length, size = (2, 1, 16, 8) if device == "cpu" else shape
    dy, *inputs = (each.transpose(1, 2) for each in leaves(BF16, *[(batch, length, heads, size)] * 4, device=device))
    lengths = torch.linspace(length // 2, length, batch, device=device)
    padding = (torch.arange(length, device=device) < lengths[:, None])[:, None, None]
    options = {"dropout_p": P, "is_causal": kind == "causal", "attn_mask": padding if kind == "padded" else None}
    kernels = {"torch, flash": SDPBackend.FLASH_ATTENTION, "torch, efficient": SDPBackend.EFFICIENT_ATTENTION}
    if kind == "padded":
        del kernels["torch, flash"]  # it takes no mask
    if device == "cpu":
        kernels = {"torch, math": SDPBackend.MATH}
    functions = {name: partial(_with_kernel, backend, **options) for name, backend in kernels.items()}
    functions[OURS] = partial(ml.scaled_dot_product_attention, **options)
    tables = {f"attention {name}": 2 * size for name in ("forward", "queries", "keys")}
    yield Case(f"attention {shape}, {kind}", both_ways(functions, inputs, dy), tables)


def _model(name: str, is_tiny: bool) -> torch.nn.Module:
    """Random weights, since a GPU machine may have no network. Only this group needs these packages."""
    import peft
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4} if name == "llama" else {}
    if is_tiny:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModel.from_config(AutoConfig.for_model(name, **sizes))
    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_dropout=P)) if name == "llama" else model


def _step(model: Any, ids: torch.Tensor) -> None:
    with torch.autocast(ids.device.type, BF16):
        loss = model(input_ids=ids, use_cache=False).last_hidden_state.float().sin().mean()
    loss.backward()
    model.zero_grad()


def model(name: str, batch: tuple[int, int], device: str) -> Iterator[Case]:
    stock = _model(name, device == "cpu").to(device).train()
    models = {"stock": stock, OURS: copy.deepcopy(stock)}
    ml.patch(models[OURS])
    ids = torch.randint(1000, 20000, (2, 4) if device == "cpu" else batch, device=device)
    for mode, prepare in {"eager": lambda each: each, "compiled": partial(_compiled, device=device)}.items():
        steps = {who: partial(_step, prepare(each), ids) for who, each in models.items()}
        yield Case(f"{_TITLES[name]}, {batch[0]} x {batch[1]} tokens, {mode}", steps, is_model=True)


def groups(device: str) -> list[Callable[[str], Iterator[Case]]]:
    """Each gets a process of its own."""
    shapes = [((32, 12, 512, 64), "padded"), ((32, 12, 512, 64), "plain")]
    shapes += [((8, 12, 1024, 64), "causal"), ((2, 16, 4096, 128), "causal")]
    families = [
        [dropout],
        [partial(fusions, width) for width in (768, 4096)],
        [partial(attention, *each) for each in shapes],
        [partial(model, name, batch) for name in _TITLES for batch in ((16, 128), (32, 512))],
    ]
    return [group for family in families for group in (family[:1] if device == "cpu" else family)]
