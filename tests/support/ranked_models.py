"""Run as a script with a folder: records small models in one process, and on two gloo ranks under each parallelism."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import distributed, multiprocessing, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import numdiff

FOLDER = Path(sys.argv[1])
X = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(1))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8, bias=False)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.mlp = nn.LayerNorm(8), Mlp()
        self.head = nn.Linear(8, 3)  # Two ranks share 3 rows unevenly.

    def forward(self, x):
        logits = self.head(x + self.mlp(self.norm(x)))
        return {"logits": logits, "loss": logits.square().mean()}


def record(name, model, *, split=False, loss=lambda result: result["loss"], passes=1, **options):
    x = X.chunk(2)[distributed.get_rank()] if split else X
    with numdiff.record(model, FOLDER / name, **options):
        total = loss(model(x))
        for left in reversed(range(passes)):
            total.backward(retain_graph=bool(left))
    if distributed.is_initialized():
        distributed.barrier()


def train(name, model, *, split=False, frozen=False):
    """Record two steps. If ``frozen``, the optimizer leaves this rank's part of the head as it was."""
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    if frozen:
        bias = model.head.bias.to_local().data
        before = bias.clone()
        optimizer.register_step_post_hook(lambda *_: bias.copy_(before))
    with numdiff.record(model, FOLDER / name, optimizer=optimizer):
        for _ in range(2):
            model(X.chunk(2)[distributed.get_rank()] if split else X)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()


def summed(result):
    return result["logits"].sum()


def on_rank_1(model, name="mlp.act"):
    if distributed.get_rank() == 1:
        model.get_submodule(name).register_forward_hook(lambda module, args, output: output * 1.01)
    return model


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"mlp.up": ColwiseParallel(), "mlp.down": RowwiseParallel()})


def sequence_parallel(model, mesh):
    """Return the model with DTensors between its modules, and partial sums for the gradients of its norm."""
    rows = Shard(1)
    parallelize_module(
        model.norm, mesh, PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=rows)
    )
    plan = {
        "norm": SequenceParallel(),
        "mlp.up": ColwiseParallel(input_layouts=rows, use_local_output=False),
        "mlp.down": RowwiseParallel(),
    }
    return parallelize_module(model, mesh, plan)


def sharded(model, mesh):
    for module in (model.mlp.up, model.mlp, model):
        fully_shard(module, mesh=mesh)
    return model


class Reduce(torch.autograd.Function):
    """All-reduces its input, or its gradient, and multiplies the sum by a factor."""

    @staticmethod
    def forward(context, x, forward, backward):
        context.factor = backward
        return reduced(x, forward)

    @staticmethod
    def backward(context, gradient):
        return reduced(gradient, context.factor), None, None


def reduced(tensor, factor):
    tensor = tensor.clone()
    if factor:
        distributed.all_reduce(tensor)
    return tensor * (factor or 1)


def by_hand(model, forward=1, backward=1):
    """Return the model with plain shards for weights, and with collectives of its own, as Megatron has them."""
    mlp, rank = model.mlp, distributed.get_rank()
    for layer, name, dim in ((mlp.up, "weight", 0), (mlp.up, "bias", 0), (mlp.down, "weight", 1)):
        setattr(layer, name, nn.Parameter(getattr(layer, name).detach().chunk(2, dim)[rank].clone()))
    mlp.forward = lambda x: Reduce.apply(Mlp.forward(mlp, Reduce.apply(x, None, backward)), forward, None)
    return model


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(each.__name__ == "DTensor" for each in types):
            return NotImplemented  # It comes back as local operators and collectives.
        self.count += "c10d" in operator.namespace and not any(
            word in operator.name() for word in ("wait", "wrap")
        )
        return operator(*args, **(kwargs or {}))


def observed(model, block):
    """Return how many collectives a pass makes, and this rank's gradients."""
    with Collectives() as seen, block:
        model(X)["loss"].backward()
    local = (getattr(each.grad, "to_local", lambda each=each: each.grad)() for each in model.parameters())
    return seen.count, [each.tolist() for each in local]


def refusal(model, name, **options):
    try:
        with numdiff.record(model, FOLDER / name, **options):
            return "the block ran"
    except numdiff.NumdiffError as error:
        return str(error)


def on_each_rank(rank):
    distributed.init_process_group("gloo", init_method=(FOLDER / "store").as_uri(), rank=rank, world_size=2)
    mesh, facts = init_device_mesh("cpu", (2,)), {}
    kinds = {
        "tp": lambda model: tensor_parallel(model, mesh),
        "sp": lambda model: sequence_parallel(model, mesh),
        "hand": by_hand,
        "fsdp": lambda model: sharded(model, mesh),
        "ddp": DistributedDataParallel,
    }
    for name, make in kinds.items():
        split = name in ("fsdp", "ddp")
        record(name, make(Model()), split=split)
        record(f"{name}-fault", make(on_rank_1(Model())), split=split)
        blocks = nullcontext(), numdiff.record(watched := make(Model()), FOLDER / f"{name}-watched")
        facts[name] = observed(make(Model()), blocks[0]), observed(watched, blocks[1])
    train("tp-steps", kinds["tp"](Model()))
    train("fsdp-steps", kinds["fsdp"](Model()), split=True)
    train("fsdp-frozen", kinds["fsdp"](Model()), split=True, frozen=rank == 1)
    record("sp-twice", kinds["sp"](Model()), passes=2)
    record("ddp-same-data", DistributedDataParallel(Model()))
    record("ddp-summed", DistributedDataParallel(Model()), split=True, loss=summed)
    record("unreduced", Model(), split=True)
    record("tp-replica", kinds["tp"](on_rank_1(Model(), "head")))
    unsynchronised = kinds["fsdp"](Model())
    unsynchronised.mlp.up.set_requires_gradient_sync(False)
    record("fsdp-unreduced", unsynchronised, split=True)
    with numdiff.record(model := DistributedDataParallel(Model()), FOLDER / "ddp-zeroed"):
        model(X.chunk(2)[rank])["loss"].backward()
        model.zero_grad()
    for name, change in (("two-dtypes", torch.Tensor.double), ("one-empty", lambda x: x[:0])):
        model = nn.Identity()
        model.forward = change if rank else torch.clone
        with numdiff.record(model, FOLDER / name):
            model(X)
    record("hand-unreduced", by_hand(Model(), forward=None))
    record("hand-averaged", by_hand(Model(), forward=0.5))
    record("hand-unreduced-gradient", by_hand(Model(), backward=None))
    drifted = kinds["sp"](Model())
    drifted.norm.weight.to_local().data[0] += 1e-6 * rank
    record("sp-drifted", drifted)

    record("ddp-replay", DistributedDataParallel(Model()), split=True, inputs_from=FOLDER / "ddp")
    record("hand-replay", by_hand(on_rank_1(Model())), inputs_from=FOLDER / "hand")
    facts["refusals"] = [
        *(refusal(kinds[name](Model()), "never", inputs_from=FOLDER / name) for name in ("tp", "fsdp")),
        refusal(Model(), "never", inputs_from=FOLDER / "single"),
        refusal(Model(), "ddp"),
    ]

    record("kept", Model())
    record("ddp-same-data", DistributedDataParallel(Model()), force=True)
    for name in ("kept", "alone") if rank == 0 else ():
        with numdiff.record(model := Model(), FOLDER / name, force=True):
            model(X)
    for name in ("sum", "max"):
        model = nn.Identity()
        model.forward = lambda x, name=name: collectives.all_reduce(x + rank, name, distributed.group.WORLD)
        with numdiff.record(model, FOLDER / name):
            model(X)
    (FOLDER / f"facts-{rank}.json").write_text(json.dumps(facts))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    record("single", Model())
    record("single-summed", Model(), loss=summed)
    record("single-twice", Model(), passes=2)
    with numdiff.record(identity := nn.Identity(), FOLDER / "single-identity"):
        identity(X)
    train("single-steps", Model())
    multiprocessing.start_processes(on_each_rank, nprocs=2, start_method="fork")
