"""Record a small Llama in one process, or on two gloo ranks of this machine. It needs ``pip install transformers``.

python examples/llama_ranks.py snapshots/one
python examples/llama_ranks.py snapshots/tp --parallel tp --fault 1.001
numdiff compare snapshots/one snapshots/tp
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import distributed, multiprocessing, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import numdiff

RANKS = 2
CONFIG = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    use_cache=False,
)
COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
ROWS = ("self_attn.o_proj", "mlp.down_proj")


def parallel(model: nn.Module, kind: str) -> nn.Module:
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (RANKS,))
    plan = dict.fromkeys(COLUMNS, ColwiseParallel()) | dict.fromkeys(ROWS, RowwiseParallel())
    for layer in model.model.layers:
        if kind == "tp":
            parallelize_module(layer, mesh, plan)
        else:
            fully_shard(layer, mesh=mesh)
    return model if kind == "tp" else fully_shard(model, mesh=mesh)


def record(options: argparse.Namespace, rank: int | None) -> None:
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG).to(getattr(torch, options.dtype))
    batches = torch.randint(CONFIG.vocab_size, (options.steps or 1, 4, 16))
    if options.fault and rank != 0:
        model.model.layers[1].mlp.act_fn.forward = lambda x: nn.functional.silu(x) * options.fault
    if rank is not None:
        model = parallel(model, options.parallel)
        batches = batches if options.parallel == "tp" else batches.chunk(RANKS, dim=1)[rank]
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False) if options.steps else None

    with numdiff.record(model, options.snapshot, optimizer=optimizer):
        for tokens in batches:
            model(input_ids=tokens, labels=tokens).loss.backward()
            if optimizer:
                optimizer.step()
                optimizer.zero_grad()


def on_rank(rank: int, options: argparse.Namespace, meeting: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"  # That is 127.0.0.1.
    distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    record(options, rank)
    distributed.barrier()
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description="Record a small Llama in one process, or on two ranks.")
    parser.add_argument("snapshot")
    parser.add_argument("--parallel", choices=["tp", "fsdp", "ddp"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=0, help="also record so many steps of AdamW")
    parser.add_argument("--fault", type=float, help="a factor in model.layers.1.mlp.act_fn, on the last rank")
    options = parser.parse_args()
    if options.parallel is None:
        record(options, None)
        return
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(on_rank, (options, Path(folder, "meeting").as_uri()), nprocs=RANKS)


if __name__ == "__main__":
    main()
