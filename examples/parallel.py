"""Train one block on one process, then tensor-parallel and sequence-parallel on two, and compare the losses.

Run it with `python examples/parallel.py`. The ranks talk over loopback.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import maskless.torch as ml

STEPS, WIDTH, HEADS = 8, 32, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down, self.norm = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        heads = [layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value)]
        attended = ml.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True).transpose(1, 2).flatten(2)
        x = ml.dropout_add_layer_norm(self.mix(attended), x, self.norm.weight, self.norm.bias, 0.1)
        return ml.bias_dropout_add(self.down(ml.bias_act_dropout(self.up(x), None, "gelu", 0.1)), None, x, 0.1)


def train(layout: str, rank: int) -> list[float]:
    torch.manual_seed(0)
    block, (x, target) = Block(), torch.randn(2, 4, 16, WIDTH)
    if layout != "one process":
        # Weights are split by head and by hidden unit. Between the layers, tokens are replicated or split.
        mesh, tokens = init_device_mesh("cpu", (2,)), Shard(1) if layout == "sequence-parallel" else Replicate()
        plan = {name: ColwiseParallel(use_local_output=False) for name in ("query", "key", "value", "up")}
        plan |= {name: RowwiseParallel(output_layouts=tokens, use_local_output=False) for name in ("mix", "down")}
        parallelize_module(block, mesh, plan)
        distribute_module(block.norm, mesh)
        x, target = (distribute_tensor(each, mesh, [tokens]) for each in (x, target))
    torch.manual_seed(1 + rank)  # the ranks need not agree: the first one's keys are used
    optimiser, losses = torch.optim.SGD(block.parameters(), 0.5), []
    for _ in range(STEPS):
        loss = (block(x) - target).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append((loss.full_tensor() if isinstance(loss, DTensor) else loss).item())
    return losses


def compare(rank: int) -> None:
    expected = train("one process", 0)
    for layout in ("one process", "tensor-parallel", "sequence-parallel"):
        losses = expected if layout == "one process" else train(layout, rank)
        torch.testing.assert_close(losses, expected, rtol=1e-5, atol=0)
        if rank == 0:
            print(f"{layout:18}", *(f"{loss:.6f}" for loss in losses))


def worker(rank: int, meeting_place: str) -> None:
    dist.init_process_group("gloo", init_method=meeting_place, rank=rank, world_size=2)
    compare(rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, ((Path(folder) / "ranks").as_uri(),), nprocs=2)
