"""The checks that each rank of test_distributed.py runs."""

import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.flop_counter import FlopCounterMode

import any_layout
import branching
import cases
import maskless.torch as ours
import parallel
from support import assert_close, assert_independent, normal, tensor


def spread(inputs, mesh, placements):
    """Split the inputs that have the first one's rank, and replicate the rest."""
    layouts = [placements if each.dim() == inputs[0].dim() else [Replicate()] * mesh.ndim for each in inputs]
    return [
        distribute_tensor(each.detach(), mesh, layout).requires_grad_()
        for each, layout in zip(inputs, layouts, strict=True)
    ]


def compare(call, inputs, sharded):
    torch.manual_seed(0)
    expected = call(*inputs)
    torch.manual_seed(dist.get_rank())
    out = call(*sharded)
    assert_close(out.full_tensor(), expected)
    dy = tensor(normal(expected.shape, seed=9))
    found = torch.autograd.grad(out.full_tensor(), sharded, dy)
    for gradient, right in zip(found, torch.autograd.grad(expected, inputs, dy), strict=True):
        assert_close(gradient.full_tensor(), right)
    return out


def check_layouts(mesh, layouts):
    for case in cases.ALL:
        inputs = case.inputs((2, 5, 37))
        for placements in layouts:
            out = compare(lambda *inputs, case=case: case.call(*inputs, 0.3), inputs, spread(inputs, mesh, placements))
            if case in cases.ELEMENTWISE:
                assert list(out.placements) == placements


def check_nothing_is_gathered(mesh):
    for case, axes in [
        (cases.BIAS_ADD, range(4)),
        (cases.GELU, range(4)),
        (cases.LAYER_NORM, range(3)),
        (cases.ATTENTION, range(2)),
    ]:
        for axis in axes:
            sharded = spread(case.inputs((6, 6, 5, 37)), mesh, [Shard(axis)])
            with CommDebugMode() as communication:
                case.call(*sharded, 0.3, rng=1)
            assert communication.get_total_counts() == 0


def check_partial_input(mesh):
    inputs = cases.BIAS_ADD.inputs((7, 37))
    for placement in (Replicate(), Shard(0)):
        share = inputs[0].detach() * (dist.get_rank() + 1) / sum(range(mesh.size() + 1))
        x = DTensor.from_local(share, mesh, [Partial()]).requires_grad_()
        out = compare(
            lambda *inputs: ours.bias_dropout_add(*inputs, 0.3), inputs, [x, *spread(inputs, mesh, [placement])[1:]]
        )
        assert out.placements == (placement,)


def check_grouped_masked_attention(mesh):
    shapes = [(3, 6, 7, 4), (3, 2, 9, 4), (3, 2, 9, 4), (6, 7, 9)]
    inputs = [tensor(normal(shape, seed=seed), grad=True) for seed, shape in enumerate(shapes)]
    for axis in range(3):
        sharded = spread(inputs, mesh, [Shard(axis)])
        compare(lambda *inputs: ours.scaled_dot_product_attention(*inputs, 0.3, True, enable_gqa=True), inputs, sharded)


def check_other_arguments(mesh):
    (x,) = inputs = cases.DROPOUT.inputs((4, 5, 6))
    mask = ours.keep_mask(x.shape, 0.3, rng=1)
    for call in (
        lambda x: ours.dropout(x * 1, 0.3, inplace=True, shared_axes=(1,)),
        lambda x: ours.dropout(x, 0.3, False, mode="downscale_in_infer"),
        lambda x: ours.alpha_dropout(x, 0.3, True, rng=torch.default_generator),
        lambda x: ours.apply_mask(x, mask, 0.3),
    ):
        compare(call, inputs, spread(inputs, mesh, [Shard(1)]))


def check_data_parallel():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 9000), nn.Dropout(0.3))
    ours.patch(model)
    wrapped = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(dist.get_rank())
    out = wrapped(torch.ones(1, 8))[0]
    out.sum().backward()
    outs = [torch.empty_like(out) for _ in range(dist.get_world_size())]
    dist.all_gather(outs, out.detach())
    assert_independent(*outs[:2], 0.3)
    assert_close(model[0].bias.grad, (torch.stack(outs) != 0).float().mean(0) / 0.7)


def check_fully_sharded(mesh):
    """Patched before or after, it shards, draws the masks of a plain patched model, and can be unpatched."""

    def results(model):
        torch.manual_seed(1)
        out = model(torch.linspace(-9, 9, 192).sin().view(3, 4, 16))
        out.sin().sum().backward()
        gradient = model.self_attn.in_proj_weight.grad
        model.zero_grad()
        return torch.cat([out.flatten(), getattr(gradient, "full_tensor", gradient.clone)().flatten()])

    def shard(model):
        for module in (model.self_attn, model):
            fully_shard(module, mesh=mesh)

    def make(*steps):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(16, 2, 32, 0.3)
        for step in steps:
            step(model)
        return model

    for model in (make(ours.patch, shard), make(shard, ours.patch)):
        assert isinstance(model.self_attn, FSDPModule)
        assert_close(results(model), results(make(ours.patch)))
        ours.unpatch(model)
        assert_close(results(model), results(make()))


def check_models_of_one_class_are_sharded_apart(mesh):
    """FSDP2 keeps one wrapper class for each class, and Hugging Face's layers give that a `forward` of its own."""
    import families

    def shard(model):
        for module in (*model.model.decoder.layers, model):
            fully_shard(module, mesh=mesh)

    def draws(make, *steps):
        model = make().train()
        for step in steps:
            step(model)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        found, runs = ours.audit(model, lambda: families.output(model)).sites, []
        model.model.decoder.layers[0].fc1.register_forward_pre_hook(lambda *args: runs.append(None))
        families.output(model).sum().backward()
        assert len(runs) == 2
        return {site.drawn_by for site in found if site.rate}

    stock, patched = ((shard,), {"torch"}), ((ours.patch, shard), {"maskless"})
    others = [((shard, ours.patch), {"maskless"}), ((ours.patch, shard, ours.unpatch), {"torch"})]
    for make, order in ((families.opt, [stock, patched, *others]), (families.bart, [patched, stock])):
        for steps, expected in order:
            assert draws(make, *steps) == expected


def check_masks_by_sample(mesh):
    for case in (cases.LAYER_NORM, cases.ATTENTION):
        inputs, options = case.inputs((4, 6, 8)), {"rng": 3, "samples": [9, 2, 7, 4]}
        for axis in (0, 1):
            out = case.call(*spread(inputs, mesh, [Shard(axis)]), 0.3, **options)
            assert_close(out.full_tensor(), case.call(*inputs, 0.3, **options))
    model, x = ours.Dropout(0.3), tensor(normal((4, 6, 8)))
    for samples in (None, [9, 2, 7, 4]):
        with ours.keyed(model, 3, samples):
            expected = model(x)
        for axis in (0, 1):
            with ours.keyed(model, 3, samples):
                assert_close(model(distribute_tensor(x, mesh, [Shard(axis)])).full_tensor(), expected)


@mock.patch("maskless.torch._subsets.LEAST_SPARED", 0)
def check_skipped_branches(mesh):
    """On one rank every sample is dropped, and on the other few are. Neither may wait for the other."""

    def gradients(wrap, skip):
        torch.manual_seed(0)
        model = nn.ModuleList([branching.Block(), branching.AfterAShortcut()])
        chain = Chain(model)
        ours.patch(chain, skip=skip)
        wrapped, x = wrap(chain), tensor(normal((8, 4, branching.WIDTH), seed=dist.get_rank()))
        for step, rates in enumerate([(1.0, 0.3), (0.3, 1.0), (1.0, 1.0)]):
            for block in model:
                block.path.rate = rates[dist.get_rank()]
            with FlopCounterMode(display=False) as counter, ours.keyed(wrapped, step, range(8)):
                out = wrapped(x)
            out.sin().sum().backward()
        found = [
            getattr(each.grad, "full_tensor", each.grad.clone)() for each in chain.parameters() if each.requires_grad
        ]
        return torch.cat([each.flatten() for each in found]), counter.get_total_flops()

    def shard(chain):
        for module in (*chain.blocks, chain):
            fully_shard(module, mesh=mesh)
        return chain

    for wrap in (nn.parallel.DistributedDataParallel, shard):
        (found, work), (expected, all_work) = gradients(wrap, True), gradients(wrap, False)
        assert_close(found, expected)
        assert work * 8 == all_work


class Chain(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks
        blocks[0].norm.requires_grad_(False)  # It is not used.

    def forward(self, x):
        for block in self.blocks:
            x = block(x, x)
        return x


def check_any_layout():
    import families

    tokens = [row[:length].tolist() for row, length in zip(families.TOKENS.repeat(2, 1), range(5, 13), strict=True)]
    torch.manual_seed(0)
    config = families.bert(initializer_range=0.3).config
    model = families.transformers.BertForSequenceClassification(config)
    any_layout.compare(model, tokens, [0, 1] * 4, steps=3)


if __name__ == "__main__":
    rank, size = map(int, sys.argv[1:3])
    dist.init_process_group("gloo", init_method=sys.argv[3], rank=rank, world_size=size)
    if size == 4:
        pairs = [[Shard(0), Shard(2)], [Shard(1), Shard(1)], [Replicate(), Shard(1)]]
        check_layouts(init_device_mesh("cpu", (2, 2)), pairs)
    else:
        line = init_device_mesh("cpu", (size,))
        check_layouts(line, [[Replicate()], [Shard(0)], [Shard(1)], [Shard(2)]])
        for check in (
            check_nothing_is_gathered,
            check_partial_input,
            check_grouped_masked_attention,
            check_other_arguments,
        ):
            check(line)
    if size == 2:
        check_data_parallel()
        check_fully_sharded(line)
        check_models_of_one_class_are_sharded_apart(line)
        parallel.compare(rank)
        check_masks_by_sample(line)
        check_skipped_branches(line)
        check_any_layout()
    dist.destroy_process_group()
    print("done")
