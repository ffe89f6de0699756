"""What the GPU benchmark races, in bfloat16. The device "cpu" gets tiny sizes, for Triton's interpreter."""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import maskless.torch as ml
from measuring import OURS, Contenders, P, both_ways, leaves

BF16 = torch.bfloat16
_DROP = partial(F.dropout, p=P)
_TITLES = {"llama": "Llama with LoRA", "bert": "BERT-base", "gpt2": "GPT-2"}
_VIT_S = {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 16}
_WITH_DROP_PATHS = {
    "ViT-S, 0.4 in every block": ("dinov2", _VIT_S | {"drop_path_rate": 0.4}),
    "ViT-S, 0.05 in every block": ("dinov2", _VIT_S | {"drop_path_rate": 0.05}),
    "ConvNeXt-T, rising to 0.5": ("convnext", {"drop_path_rate": 0.5}),
}


class Case(NamedTuple):
    name: str
    contenders: Contenders  # the first is the baseline
    check: Callable[[], None]  # raises if our result is wrong
    tables: dict[str, int] = {}  # noqa: RUF012  (of block shapes that a sweep varies, each with the size that picks an entry)
    is_model: bool = False


def _compiled(function: Any, device: str, **options: str) -> Any:
    return torch.compile(function, dynamic=False, **({"backend": "eager"} if device == "cpu" else options))


def _assert_near(found: torch.Tensor, expected: torch.Tensor) -> None:
    """Rounding to bfloat16 gives an error of about 0.002, and a wrong mask one of 0.2."""
    error = (found.float() - expected).norm() / expected.norm()
    assert error < 0.02, f"the result is off by {error:.2g} of its norm"


def _check(ours: Callable, written_out: Callable, inputs: list[torch.Tensor]) -> None:
    """Compare the result and the gradients with torch's in float32, around the mask that the CPU draws."""

    def drop(x: torch.Tensor) -> torch.Tensor:
        return x * ml.keep_mask(x.shape, P, rng=1, device="cpu").to(x.device) / (1 - P)

    wide = [each.detach().float().requires_grad_() for each in inputs]
    out, expected = ours(*inputs, rng=1), written_out(drop, *wide)
    dy = torch.randn_like(out)
    gradients = torch.autograd.grad(out, inputs, dy), torch.autograd.grad(expected, wide, dy.float())
    for pair in [(out, expected), *zip(*gradients, strict=True)]:
        _assert_near(*pair)


def dropout(device: str) -> Iterator[Case]:
    for size in [1000] if device == "cpu" else [2**17, 2**22, 2**27]:
        (leaf,) = leaves(BF16, (size,), device=device)
        x, ours = leaf.detach(), partial(ml.dropout, p=P)
        contenders = {"copy": partial(torch.empty_like(x).copy_, x), OURS: partial(ours, x), "torch": partial(_DROP, x)}
        check = partial(_check, ours, lambda drop, x: drop(x), [leaf])
        yield Case(f"dropout of {size:,}, forward", contenders, check, {"flat": 0} if size >= 2**27 else {})
    for rows, width in [(16, 64)] if device == "cpu" else [(512, 4096), (2048, 4096), (16384, 4096)]:
        dy, *inputs = leaves(BF16, (rows, 16), (rows, width), (16, width), device=device)
        ours, written_out = partial(ml.dropout_linear, p=P), lambda drop, x, weight: F.linear(drop(x), weight)
        contenders = both_ways({"no dropout": F.linear, OURS: ours, "torch": partial(written_out, _DROP)}, inputs, dy)
        tables = {"linear forward": 32, "linear backward": 32} if rows in (16, 2048) else {}
        check = partial(_check, ours, written_out, inputs)
        yield Case(f"`dropout_linear`, {rows, width} to rank 16", contenders, check, tables)


def fusions(shape: tuple[int, int], device: str) -> Iterator[Case]:
    shape = (8, 16) if device == "cpu" else shape
    row, width = shape[1:], shape[1]
    operations = {
        "bias_dropout_add": ([shape, row, shape], lambda drop, x, b, r: drop(x + b) + r, ["elementwise"]),
        "bias_act_dropout": ([shape, row], lambda drop, x, b: drop(F.gelu(x + b)), []),
        "dropout_add_layer_norm": (
            [shape, shape, row, row],
            lambda drop, x, r, w, b: F.layer_norm(drop(x) + r, row, w, b),
            ["norm", "norm backward", "sums"],
        ),
        "dropout_add_rms_norm": ([shape, shape, row], lambda drop, x, r, w: F.rms_norm(drop(x) + r, row, w, 1e-6), []),
        "softmax_dropout": ([shape], lambda drop, x: drop(x.softmax(-1)), ["softmax"]),
    }
    for name, (shapes, written_out, tables) in operations.items():
        ours = partial(getattr(ml, name), p=P, **({"activation": "gelu"} if name == "bias_act_dropout" else {}))
        dy, *inputs = leaves(BF16, shape, *shapes, device=device)
        compiled = partial(_compiled(written_out, device), _DROP)
        contenders = both_ways(
            {"`torch.compile`": compiled, OURS: ours, "torch": partial(written_out, _DROP)}, inputs, dy
        )
        check = partial(_check, ours, written_out, inputs)
        yield Case(f"`{name}` {shape}", contenders, check, dict.fromkeys(tables, width))


def _with_kernel(backend: SDPBackend, *inputs: torch.Tensor, **options: Any) -> torch.Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*inputs, **options)


def attention(shape: tuple[int, ...], kind: str, device: str) -> Iterator[Case]:
    """Torch's default may be cuDNN's kernel, which rounds the rate to sixteenths, and so does not drop at this one."""
    batch, heads, length, size = (2, 1, 16, 8) if device == "cpu" else shape
    dy, *inputs = (each.transpose(1, 2) for each in leaves(BF16, *[(batch, length, heads, size)] * 4, device=device))
    padding = _padding(batch, length, device)[:, None, None]
    mask = {"padded": padding, "Hugging Face's mask": padding.repeat(1, 1, length, 1)}.get(kind)
    options = {"dropout_p": P, "is_causal": kind == "causal", "attn_mask": mask}
    kernels = {"torch, flash": SDPBackend.FLASH_ATTENTION, "torch, efficient": SDPBackend.EFFICIENT_ATTENTION}
    if mask is not None:
        del kernels["torch, flash"]  # it takes no mask
    if device == "cpu":
        kernels = {"torch, math": SDPBackend.MATH}
    functions = {name: partial(_with_kernel, backend, **options) for name, backend in kernels.items()}
    functions["torch, default"] = partial(F.scaled_dot_product_attention, **options)
    functions[OURS] = partial(ml.scaled_dot_product_attention, **options)

    def written_out(drop: Callable, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        everything = torch.ones(length, length, dtype=torch.bool, device=device)
        seen = everything.tril() if kind == "causal" else everything if mask is None else mask
        return drop((query @ key.mT / size**0.5).masked_fill(~seen, -torch.inf).softmax(-1)) @ value

    tables = {f"attention {name}": 2 * size for name in ("forward", "queries", "keys")}
    check = partial(_check, functions[OURS], written_out, inputs)
    yield Case(f"attention {shape}, {kind}", both_ways(functions, inputs, dy), check, tables)


def _padding(batch: int, length: int, device: str) -> torch.Tensor:
    return torch.arange(length, device=device) < torch.linspace(length // 2, length, batch, device=device)[:, None]


def _model(name: str, is_tiny: bool) -> torch.nn.Module:
    """Random weights, since a GPU machine may have no network. Only this group needs these packages."""
    import peft
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4} if name == "llama" else {}
    if is_tiny:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModel.from_config(AutoConfig.for_model(name, **sizes))
    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_dropout=P)) if name == "llama" else model


def _output(model: Any, ids: torch.Tensor, attended: torch.Tensor, is_keyed: bool) -> torch.Tensor:
    with ml.keyed(model, 1, range(len(ids))) if is_keyed else nullcontext():
        return model(input_ids=ids, attention_mask=attended, use_cache=False).last_hidden_state.float()


def _step(model: Any, ids: torch.Tensor, attended: torch.Tensor, is_keyed: bool) -> None:
    torch.compiler.cudagraph_mark_step_begin()
    with torch.autocast(ids.device.type, BF16):
        loss = _output(model, ids, attended, is_keyed).sin().mean()
    loss.backward()
    model.zero_grad()


def _check_model(model: torch.nn.Module, ids: torch.Tensor, attended: torch.Tensor) -> None:
    """With one key, the model must give on the device what it gives on the CPU."""
    inputs = ids[:2, :32], attended[:2, :32]
    with torch.no_grad():
        expected = _output(copy.deepcopy(model).cpu(), *(each.cpu() for each in inputs), is_keyed=True)
        _assert_near(_output(model, *inputs, is_keyed=True).cpu(), expected)


def model(name: str, batch: tuple[int, int], device: str) -> Iterator[Case]:
    """A CUDA graph would repeat one block's masks, so `keyed` does not race with `reduce-overhead`."""
    stock = _model(name, device == "cpu").to(device).train()
    ml.patch(patched := copy.deepcopy(stock))
    ids = torch.randint(1000, 20000, (2, 4) if device == "cpu" else batch, device=device)
    inputs = ids, _padding(*ids.shape, device).long()
    for mode in ("eager", "default", "reduce-overhead"):
        prepare = (lambda each: each) if mode == "eager" else partial(_compiled, device=device, mode=mode)
        models = {"stock": stock, OURS: patched} | ({} if mode == "reduce-overhead" else {"`keyed`": patched})
        steps = {who: partial(_step, prepare(each), *inputs, who == "`keyed`") for who, each in models.items()}
        title = f"{_TITLES[name]}, {batch[0]} x {batch[1]} tokens, {'compiled' if mode == 'default' else mode}"
        yield Case(title, steps, partial(_check_model, patched, *inputs), is_model=True)


def _image_step(model: torch.nn.Module, images: torch.Tensor) -> None:
    with torch.autocast(images.device.type, BF16):
        loss = model(images)[0].float().sin().mean()
    loss.backward()
    model.zero_grad()


def _check_skipping(patched: torch.nn.Module, skipping: torch.nn.Module, images: torch.Tensor) -> None:
    with torch.no_grad():
        _assert_near(*(ml.keyed(each, 1, range(len(images)))(each)(images)[0] for each in (skipping, patched)))


def skipped(name: str, device: str) -> Iterator[Case]:
    """A GPU machine may lack timm, so these are Hugging Face's. Its DINOv2 is a ViT with one rate throughout."""
    from transformers import AutoConfig, AutoModel

    kind, options = _WITH_DROP_PATHS[name]
    batches, size = ([8], 28) if device == "cpu" else ([32, 128], 224)
    options = options | ({"hidden_size": 12, "num_hidden_layers": 1} if device == "cpu" else {})
    stock = AutoModel.from_config(AutoConfig.for_model(kind, image_size=size, **options)).to(device).train()
    models = {"stock": stock, OURS: copy.deepcopy(stock), "`skip=True`": copy.deepcopy(stock)}
    ml.patch(models[OURS]), ml.patch(models["`skip=True`"], skip=True)
    for batch in batches:
        images = torch.randn(batch, 3, size, size, device=device)
        steps = {who: partial(_image_step, each, images) for who, each in models.items()}
        check = partial(_check_skipping, models[OURS], models["`skip=True`"], images)
        yield Case(f"{name}, {batch} images", steps, check, is_model=True)


def groups(device: str) -> list[Callable[[str], Iterator[Case]]]:
    """Each gets a process of its own."""
    shapes = [((32, 12, 512, 64), kind) for kind in ("Hugging Face's mask", "padded", "plain")]
    shapes += [((8, 12, 1024, 64), "causal"), ((2, 16, 4096, 128), "causal")]
    families = [
        [dropout],
        [partial(fusions, shape) for shape in ((2048, 768), (16384, 4096))],
        [partial(attention, *each) for each in shapes],
        [partial(model, name, batch) for name in _TITLES for batch in ((16, 128), (32, 512))],
        [partial(skipped, name) for name in _WITH_DROP_PATHS],
    ]
    return [group for family in families for group in (family[:1] if device == "cpu" else family)]
