"""Writes a random module for each seed, and checks that stock torch, `patch(fuse=False)` and `patch()` agree on it."""

import contextlib
import importlib.util
import itertools
import random
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import maskless.torch as ours
from fused_kernels import fused_kernels
from support import TOLERANCES, assert_close

# Sequences are fused only from the second size on, and dropped factors are made again only at the third.
SHAPES = [(2, 6, 8), (3, 12, 8), (3, 12, 8), (16, 64, 32)]
# Each has the dtype of the branches, and that of the residuals.
PRECISIONS = {
    "double": (torch.float64, torch.float64),
    "mixed": (torch.bfloat16, torch.float32),
    "autocast": (torch.bfloat16, torch.float32),
}
RATES = [0.2, 1 / 3]  # Torch rounds the scale to the data's dtype, and bfloat16 holds these two exactly.
HEADER = """\
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def halve(x):
    x.data.mul_(0.5)


def hooked(register, hook):
    register(hook)
    return register.__self__


class Generated(nn.Module):
    def kept(self, x):
        self.seen.append(x)
        return x

"""
HOOKS = [
    "register_forward_hook, lambda module, inputs, out: out * 0.5",
    "register_forward_hook, lambda module, inputs, out: self.seen.append(out)",
    "register_forward_pre_hook, lambda module, inputs: inputs[0] * 0.5",
    "register_forward_pre_hook, lambda module, inputs: self.seen.append(inputs[0])",
]
LAYOUTS = ["{}.mT.contiguous().mT", "{}.transpose(0, 1).contiguous().transpose(0, 1)"]
READS = ["self.seen.append({})", "self.seen.append({}.tanh())", "if wanted:\n    self.seen.append({})"]
EDITS = ["{}.mul_(0.5)", "{}[0].add_(1)"]


def indented(lines):
    return [textwrap.indent(line, "    ") for line in lines]


class Writer:
    """A module is a few blocks. Each is a chain of steps, which are templates with `{}` for the value so far.

    Only float64 modules have every kind of part, so that few kernels need compiling.
    """

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count()
        self.pick = self.random.choice
        self.shape, self.precision = self.pick(SHAPES), self.pick(["double", *PRECISIONS])
        self.narrow, self.wide = PRECISIONS[self.precision]
        self.is_double = self.precision == "double"
        self.parts, self.methods, self.lines, self.variables, self.optional = ["super().__init__()"], [], [], [], set()
        self.source = self.module()

    def sometimes(self, share):
        return self.random.random() < share

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def attribute(self, stem, value):
        name = f"self.{self.name(stem)}"
        self.parts.append(f"{name} = {value}")
        return name

    def variable(self, stem, value):
        self.variables.append(name := self.name(stem))
        self.lines.append(f"{name} = {value}")
        return name

    def skippable(self, step):
        self.optional.add(step)
        return step

    def method(self, signature, body):
        self.methods.append("\n".join([f"def {signature}:", *indented(body)]))

    def perhaps_hooked(self, module):
        return f"hooked({module}.{self.pick(HOOKS)})" if self.sometimes(0.06) else module

    def child(self, stem, module):
        return self.attribute(stem, self.perhaps_hooked(module)) + "({})"

    def perhaps_transposed(self, value):
        return self.pick(LAYOUTS).format(value) if self.sometimes(0.15) else value

    def perhaps_kept(self, value):
        """The caller gets this value too, and so sees whether a later step works in place."""
        return f"self.kept({value})" if self.sometimes(0.4) else value

    def dropout_module(self):
        return f"nn.Dropout({self.pick([*RATES * 8, 0.0])}, inplace={self.sometimes(0.12)})"

    def dropout(self):
        rate = self.pick(RATES)
        functional = [
            f"F.dropout({{}}, {rate}, self.training)",
            f"nn.functional.dropout({{}}, p={rate}, training=self.training)",
            f"F.dropout({{}}, {rate}, inplace={self.sometimes(0.4)})",
            f"F.dropout({{}}, {rate}, training=wanted)",
        ]
        step = self.pick(functional) if self.sometimes(0.4) else self.child("drop", self.dropout_module())
        if not self.sometimes(0.15):
            return step
        helper = self.name("helper")
        self.method(f"{helper}(self, x, wanted)", [f"return {step.format(self.pick(['x', 'x.sin()']))}"])
        return f"self.{helper}({{}}, wanted)"

    def linear_module(self):
        dtype = self.wide if self.precision == "autocast" else self.narrow
        return f"nn.Linear({self.shape[-1]}, {self.shape[-1]}, bias={self.sometimes(0.8)}, dtype={dtype})"

    def linear(self):
        return self.child("linear", self.linear_module())

    def activation_module(self):
        """ReLU needs float64, since any rounding across its kink changes a gradient wholly."""
        exact = ["nn.GELU('tanh')", "nn.SiLU()", "nn.SiLU(True)", "nn.ReLU()", "nn.ReLU()", "nn.ReLU(True)"]
        return self.pick(["nn.GELU()", "nn.GELU()", "nn.Tanh()", *exact * self.is_double])

    def activation(self):
        exact = ["F.gelu({}, approximate='tanh')", "F.silu({})", "F.relu({})", "torch.relu({})"]
        functional = self.pick(["F.gelu({})", *exact * self.is_double])
        return functional if self.sometimes(0.4) else self.child("act", self.activation_module())

    def norm(self):
        exact = [f"RMSNorm({self.shape[-1]}, 0.01", f"RMSNorm({self.shape[-1]}", f"LayerNorm({self.shape[-2:]}"]
        exact += [f"LayerNorm({self.shape[-1]}, 0.1, elementwise_affine=False"]
        kind = self.pick([f"LayerNorm({self.shape[-1]}"] * 3 + exact * self.is_double)
        return self.child("norm", f"nn.{kind}, dtype={self.wide})")

    def plus(self, term, may_edit_term):
        forms = [f"({{}} + {term})", f"({term} + {{}})", f"{{}} += {term}", *[f"{term} += {{}}"] * may_edit_term]
        return self.skippable(self.pick(forms))

    def residual_steps(self):
        term = self.pick(["r"] * 7 + ["x", "x", "r.detach()", "r[0, 0]", "r[:, :1]"])
        is_whole = "[" not in term
        residual = self.variable("residual", (self.perhaps_transposed(term) if is_whole else term) + ".clone()")
        first = self.linear() if self.sometimes(0.5) else self.pick(["{}.sin()", f"{{}}.sin().to({self.wide})"])
        first = self.perhaps_kept(self.perhaps_transposed(first))
        steps = [first, self.skippable(self.dropout()), self.plus(residual, is_whole)]
        return [*steps, self.skippable(self.norm())] if self.sometimes(0.5) else steps

    def feeding_steps(self):
        if self.sometimes(0.3):
            modules = [self.linear_module(), self.activation_module(), self.dropout_module(), self.linear_module()]
            modules = modules[self.sometimes(0.2) : 3 + self.sometimes(0.7)]
            return ["{}.clone()", self.child("mlp", f"nn.Sequential({', '.join(map(self.perhaps_hooked, modules))})")]
        first = self.linear() if self.sometimes(0.7) else self.perhaps_transposed("{}.sin()")
        steps = [self.perhaps_kept(first), self.activation(), self.dropout()]
        return [*steps, self.linear()] if self.sometimes(0.7) else steps

    def attention_steps(self):
        (batch, tokens, width), has_heads = self.shape, self.sometimes(0.5)
        split = f".reshape({batch}, {tokens}, 2, -1).transpose(1, 2)" * has_heads
        query, key, value = (self.variable(stem, self.linear().format("x") + split) for stem in "qkv")
        key = self.variable("k", f"{key}.transpose(-1, -2)") if self.sometimes(0.5) else f"{key}.mT"
        products = ["({} @ %s)", "torch.matmul({}, %s)", *["torch.bmm({}, %s)"] * (not has_heads)]
        scales = ["({} * 0.35)", "({} * %s)", f"({{}} / math.sqrt({width}))", "({} / 3)", "(0.6 * {})", "({} / -%s)"]
        steps = [self.pick(products).format(query) % key]
        for scale in self.random.sample(scales, self.pick([0, 1, 1, 1, 2])):
            steps.append(self.skippable(scale % self.attribute("scale", 0.75) if "%s" in scale else scale))
        is_along_rows = self.sometimes(0.9)
        for _ in range(self.pick([0, 1, 1, 2])):
            shape = self.pick([(tokens, tokens), (batch, *[1] * has_heads, 1, tokens)])
            dtype = self.pick([self.narrow, self.wide])
            learnt = f"nn.Parameter(torch.zeros({shape}, dtype={dtype}))"
            causal = f"torch.full(({tokens}, {tokens}), -math.inf, dtype={dtype}).triu(1)"
            bias = self.attribute("bias", causal if is_along_rows and self.sometimes(0.4) else learnt)
            steps.append(self.plus(self.variable("bias", f"{bias}.clone()"), may_edit_term=False))
        softmax = self.pick(["{}.softmax(%d)", "F.softmax({}, dim=%d)", "torch.softmax({}, %d)"])
        steps += [softmax % (-1 if is_along_rows else -2), self.skippable(self.dropout())]
        steps += [f"{{}}.to({value}.dtype)"] * self.sometimes(0.15)
        steps.append(self.pick(products) % value)
        return [*steps, *[f"{{}}.transpose(1, 2).reshape({self.shape})"] * has_heads]

    def meddle(self, actions, share):
        """Read or edit one of the block's variables, which fusion may have put off making or have saved."""
        if self.variables and self.sometimes(share):
            self.lines.append(self.pick(actions).format(self.pick([*self.variables, *self.variables[-2:] * 2])))

    def chain(self, steps, edits):
        """Each step is nested in the next, or sets a new variable, or sets the same one again, perhaps in a branch."""
        value, share_of_statements = "x", self.pick([0.0, 0.5, 1.0])
        for step in steps:
            if step.startswith("{} +=") and value not in self.variables:
                value = self.variable("h", value)
            code, is_named = step.format(value), value in self.variables
            is_optional = is_named and step in self.optional and self.sometimes(0.15)
            branch = f"if {self.pick(['wanted', 'not wanted', 'self.training'])}:\n    " * is_optional
            if " += " in code:
                self.lines.append(branch + code)
                value = code.split()[0]
            elif not self.sometimes(share_of_statements):
                value = code
                continue
            elif is_optional or (is_named and self.sometimes(0.6)):
                self.lines.append(f"{branch}{value} = {code}")
            else:
                value = self.variable("h", code)
            self.meddle([*READS, *edits], 0.06)
        result = self.variable("out", value)
        self.meddle(READS, 0.2)
        self.meddle(EDITS, 0.2)
        return result

    def block(self):
        self.lines, self.variables = [], []
        kinds = [self.residual_steps, self.residual_steps, self.feeding_steps, self.attention_steps]
        form = self.pick(["plain"] * 4 + ["loop", "branch", "method", "checkpoint", "checkpoint"])
        # A recomputation may stop before an edit through `.data`, so stock torch has no one answer for that.
        result = self.chain(self.pick(kinds)(), EDITS if form == "checkpoint" else [*EDITS, "halve({})"])
        lines = [*self.lines, f"self.seen.append({result})", f"x = {result}.to({self.narrow})"]
        if form == "loop":
            return ["for _ in range(2):", *indented(lines)]
        if form == "branch":
            return [f"if {self.pick(['wanted', 'not wanted'])}:", *indented(lines), "else:", *indented(self.block())]
        if form == "plain":
            return lines
        name = self.name("block")
        self.method(f"{name}(self, x, r, wanted)", [*lines, "return x"])
        if form == "method":
            return [f"x = self.{name}(x, r, wanted)"]
        return [f"x = checkpoint(self.{name}, x, r, wanted, use_reentrant={self.sometimes(0.4)})"]

    def module(self):
        count = self.pick([1, 2, 3]) if self.is_double else 1
        blocks = [line for _ in range(count) for line in self.block()]
        self.method("forward(self, x, r, wanted)", ["self.seen = []", *blocks, "return [x, *self.seen]"])
        self.method("__init__(self)", self.parts)
        return HEADER + "\n\n".join(indented(self.methods[::-1])) + "\n"


class OurMasks(TorchDispatchMode):
    """Stock dropout runs as ever, but on the mask that ours would draw from the same generator."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.bernoulli_.float:
            return args[0].copy_(ours.keep_mask(args[0].shape, 1 - args[1]))
        return func(*args, **(kwargs or {}))


def built(cls, seed):
    torch.manual_seed(seed)
    model = cls()
    for name, parameter in model.named_parameters():
        if name.startswith(("norm", "bias")):
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def forward(model, writer, seed):
    torch.manual_seed(seed)
    x, r = (torch.randn(writer.shape).to(dtype).requires_grad_() for dtype in (writer.narrow, writer.wide))
    with torch.autocast("cpu", torch.bfloat16, enabled=writer.precision == "autocast"):
        return (x, r), model(x, r, seed % 3 > 0)


def step(model, writer, seed):
    """The parameters' gradients are joined, since some are nothing but rounding, as that of the keys' bias is."""
    (x, r), outputs = forward(model, writer, seed)
    results = {f"output {number}": each.detach().clone() for number, each in enumerate(outputs)}
    forms = {name: (out.dtype, out.stride(), out.requires_grad) for name, out in zip(results, outputs, strict=True)}
    sum((each.nan_to_num(neginf=0) * torch.randn(each.shape)).sum() for each in outputs).backward()
    leaves = {"x": x, "r": r, **dict(model.named_parameters())}
    gradients = {name: each.grad for name, each in leaves.items() if each.grad is not None}
    forms |= {name: each.dtype for name, each in gradients.items()}
    results |= {f"gradient of {name}": gradients.pop(name) for name in "xr" if name in gradients}
    joined = torch.cat([torch.zeros(0), *(each.flatten() for each in gradients.values())])
    return forms, results | {"gradients of the parameters": joined, "next random number": torch.rand(())}


def assert_close_as_a_whole(actual, expected):
    """Fused code rounds less often, and after several steps in bfloat16, a few entries are always far out."""
    actual, expected = (each.double().nan_to_num(neginf=0) for each in (actual, expected))
    assert (actual - expected).norm() <= TOLERANCES["bfloat16 on the way"] * expected.norm()


@contextlib.contextmanager
def noting(note):
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def check(seed):
    """Return the fused kernels that ran, or None if stock torch refuses the module, as it does some in-place edits."""
    writer = Writer(seed)
    with tempfile.TemporaryDirectory() as folder, noting(f"Seed {seed}, {writer.precision}:\n{writer.source}"):
        (path := Path(folder, "generated_module.py")).write_text(writer.source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        stock, unfused, fused = (built(module.Generated, seed) for _ in range(3))
        try:
            if "checkpoint(" in writer.source:  # It would hide an edit of a saved tensor, which torch refuses.
                with mock.patch.object(module, "checkpoint", lambda block, *inputs, use_reentrant: block(*inputs)):
                    step(built(module.Generated, seed), writer, seed)
            with OurMasks():
                stock_forms, expected = step(stock, writer, seed)
        except RuntimeError:
            return None
        for model in (unfused, fused):
            with noting(f"With fuse={model is fused}."):
                ours.patch(model, fuse=model is fused)
                forms, results = step(model, writer, seed)
                assert forms == stock_forms, {name: (forms.get(name), form) for name, form in stock_forms.items()}
                for name, result in results.items():
                    with noting(f"In the {name}."):
                        (assert_close if writer.is_double else assert_close_as_a_whole)(result, expected[name])
            expected = results
        return fused_kernels(forward, fused, writer, seed)
