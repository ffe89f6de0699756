"""Makes a random sequence of calls for each seed, and checks that each gives what it gives with empty caches.

Most calls repeat an earlier one but for a single choice, since that is what a cache could fail to tell apart.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch

import maskless.torch as ours
from maskless import Key, Shard
from maskless._ops import plan
from maskless.torch import _transformer
from maskless.torch._runtime import dispatch, draws

LENGTH = 60
# Other choices may need a kernel of their own, which takes a second to compile, so a history varies only a few of them.
FREELY_VARIED = {"shape", "order", "p", "rng", "shard", "mode", "eps", "scale", "inplace", "x.requires_grad"}
OTHERS_VARIED = 3


def forget_calls():
    for cache in (plan._PLANS, dispatch._ROUTES, _transformer._WEIGHTS_SHAPES):
        cache.clear()
    draws._known_draw.cache_clear()


# In each list of choices, the first is the usual one.
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "padded": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "offset": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
}
OF_EACH_TENSOR = {
    "layout": [*LAYOUTS],
    "dtype": [None, torch.bfloat16],  # None stands for that of the whole call.
    "requires_grad": [True, False],
    "given": ["itself", "none", "the first", "too short"],
}
RNGS = {
    "int": lambda number: number,
    "none": lambda number: None,
    "key": lambda number: Key(7, number),
    "tensor": lambda number: torch.tensor([number, 3]),
    "generator": lambda number: torch.Generator().manual_seed(number),
}
MODES = {
    "grad": torch.enable_grad,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}
OF_EACH_CALL = {
    "shape": [(4, 6, 16), (4, 16, 6), (6, 6, 6), (4, 1, 16), (2, 2, 6, 16), (0, 6, 16)],
    "dtype": [torch.float32, torch.bfloat16],
    "context": [*MODES],
    "order": [1, 2, 0],
    "upstream": [*LAYOUTS],
    "p": [0.3, 0.6, 1.0],
}
DRAWN = {"training": [True, False], "rng": [*RNGS], "samples": [None, 1, 2], "shard": [None, 0, 1]}
SCALED = {"mode": ["upscale_in_train", "downscale_in_infer"]}
USUAL = DRAWN | SCALED | {"shared_axes": [(), (1,), (0, 1)]}
NORM = USUAL | {"eps": [1e-5, 0.1], "prenorm": [False, True], "out_dtype": [None, torch.bfloat16]}
SCORED = {"scale": [0.5, 0.25], "is_causal": [False, True]}


class Function(NamedTuple):
    call: Callable
    tensors: str  # Their names, which also choose their shapes.
    options: dict
    rate: str = "p"


def shape_of(function, name, shape):
    if function.call is ours.dropout_linear and name != "x":
        return (5, shape[-1]) if name == "weight" else (5,)
    if name == "attn_mask":
        return shape[-2], shape[-1 if function.call is ours.softmax_dropout else -2]
    return shape[-1:] if name in ("bias", "x_bias", "weight") else shape


def dropout_of_a_copy(x, **options):
    return ours.dropout(x.clone() if options["inplace"] else x, **options)


def keep_mask(x, training, **options):
    return ours.keep_mask(x.shape, **options)


def apply_mask(x, packed, **options):
    return ours.apply_mask(x, ours.keep_mask(x.shape, 0.3, packed=packed), packed=packed, **options)


FUNCTIONS = [
    Function(dropout_of_a_copy, "x", USUAL | {"inplace": [False, True]}),
    Function(ours.bias_dropout_add, "x bias residual", USUAL),
    Function(ours.bias_act_dropout, "x bias", USUAL | {"activation": ["gelu", "relu"]}),
    Function(ours.dropout_add_layer_norm, "x x_bias residual weight bias", NORM),
    Function(ours.dropout_add_rms_norm, "x x_bias residual weight", NORM),
    Function(ours.softmax_dropout, "x attn_mask", USUAL | SCORED),
    Function(ours.dropout_linear, "x weight bias", USUAL),
    Function(ours.scaled_dot_product_attention, "query key value attn_mask", DRAWN | SCORED, "dropout_p"),
    Function(ours.dropout1d, "input", DRAWN),
    Function(ours.alpha_dropout, "input", DRAWN),
    Function(ours.feature_alpha_dropout, "input", DRAWN),
    Function(ours.drop_path, "x", DRAWN | {"scale_by_keep": [True, False]}, "drop_prob"),
    Function(keep_mask, "x", DRAWN | {"packed": [False, True]}),
    Function(apply_mask, "x", SCALED | {"packed": [False, True]}),
]


class Call(NamedTuple):
    function: Function
    changes: dict  # The choices that are not the usual ones.

    def all_choices(self):
        names = self.function.tensors.split()
        of_tensors = {f"{name}.{aspect}": choices for name in names for aspect, choices in OF_EACH_TENSOR.items()}
        return OF_EACH_CALL | self.function.options | of_tensors

    def possible_changes(self, free):
        choices = self.all_choices()
        return [{name: each} for name in choices if (name in FREELY_VARIED) == free for each in choices[name][1:]]

    def __str__(self):
        return f"{self.function.call.__name__} with {self.changes}"


def history(seed):
    """Most calls are of one function. Those of a second one share its caches."""
    chooser = random.Random(seed)
    calls = [Call(FUNCTIONS[seed % len(FUNCTIONS)], {}), Call(chooser.choice(FUNCTIONS), {})]
    others = chooser.sample(calls[0].possible_changes(free=False), OTHERS_VARIED)
    while len(calls) < LENGTH:
        earlier = chooser.choice([*calls[:1] * 3, *(call for call in calls if len(call.changes) < 2)])
        free = earlier.possible_changes(free=True)
        change = chooser.choice([{}, *free, *others * 2 * (earlier.function is calls[0].function)])
        calls.append(earlier._replace(changes=earlier.changes | change))
    chooser.shuffle(calls)
    return calls


def arguments_of(call, chosen, number):
    function, shape, tensors = call.function, chosen["shape"], {}
    for name in function.tensors.split():
        layout, dtype, requires_grad, given = (chosen[f"{name}.{aspect}"] for aspect in OF_EACH_TENSOR)
        values = torch.randn(shape_of(function, name, shape)).to(dtype or chosen["dtype"])
        own = LAYOUTS[layout](values[..., 1:] if given == "too short" else values).requires_grad_(requires_grad)
        first = next(iter(tensors.values()), own)
        tensors[name] = {"none": None, "the first": first}.get(given, own) if tensors else own
    options = {name: chosen[name] for name in function.options} | {function.rate: chosen["p"]}
    if "rng" in options:
        options["rng"] = RNGS[chosen["rng"]](number)
        if chosen["samples"] is not None:
            options["samples"] = [number + chosen["samples"] * row for row in range(shape[0])]
        if chosen["shard"] is not None:
            dropped = (*shape[1:-1], shape[-2]) if "query" in tensors else shape[1:]
            options["shard"] = Shard((shape[0] + 1, *dropped), (chosen["shard"], *[0] * len(dropped)))
    return tensors, options


def described(tensor):
    if tensor is None:
        return None
    bits = tensor.detach().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).numpy().tobytes()
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad, bits


def stages(call, number):
    """Yield the outputs, and then each order of gradients, so that other calls can run in between."""
    chosen = {name: choices[0] for name, choices in call.all_choices().items()} | call.changes
    generator = torch.Generator().manual_seed(number)
    torch.manual_seed(number)
    tensors, options = arguments_of(call, chosen, number)
    leaves = [each for each in tensors.values() if each is not None and each.requires_grad]
    try:
        with MODES[chosen["context"]]():
            results = call.function.call(**tensors, **options)
    except (TypeError, ValueError, RuntimeError) as error:
        yield [repr(error)]
        return
    results = results if isinstance(results, tuple) else (results,)
    yield [*map(described, results), torch.rand(()).item()]
    for remaining in reversed(range(chosen["order"])):
        results = [each for each in results if each is not None and each.requires_grad]
        if not results:
            return
        upstream = [torch.randn(each.shape, generator=generator).to(each.dtype) for each in results]
        upstream = list(map(LAYOUTS[chosen["upstream"]], upstream))
        results = torch.autograd.grad(results, leaves, upstream, create_graph=remaining > 0, allow_unused=True)
        yield list(map(described, results))


def check(seed):
    """Return how many of the calls gave gradients."""
    calls, chooser = history(seed), random.Random(seed)
    waiting = [(number, stages(call, number)) for number, call in enumerate(calls)]
    found = [[] for _ in calls]
    forget_calls()
    while waiting:
        number, running = entry = chooser.choice(waiting[:3])
        if (stage := next(running, None)) is None:
            waiting.remove(entry)
        else:
            found[number].append(stage)
    for number, call in enumerate(calls):
        forget_calls()
        if found[number] != list(stages(call, number)):
            earlier = "\n".join(map(str, calls[: number + 3]))
            raise AssertionError(f"Seed {seed}: call {number}, {call}, depends on the others:\n{earlier}")
    return sum(len(each) > 1 for each in found)
