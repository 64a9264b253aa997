"""Two processes record one distributed model."""

import subprocess
import sys

import pytest
from command import environment

import numdiff

SCRIPT = """
import sys
from pathlib import Path
import torch
import torch.distributed as distributed
import numdiff

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
distributed.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
torch.manual_seed(0)
inner = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
model, x = torch.nn.parallel.DistributedDataParallel(inner), torch.randn(2, 4, 8)[rank]

def record(name, **options):
    with numdiff.record(model, folder / name, **options):
        model(x).square().sum().backward()
    distributed.barrier()

for name in ("old", "same", "kept"):
    record(name)
record("same", force=True)
record("replay", inputs_from=folder / "old")
try:
    record("old")
    sys.exit("it was not refused")
except numdiff.NumdiffError:
    pass
if rank == 0:
    for name in ("kept", "alone"):
        with numdiff.record(model, folder / name, force=True):
            inner(x)
distributed.barrier()
if rank == 1:
    inner[1].register_forward_hook(lambda module, args, output: output * 1.01)
record("faulty")

from torch.distributed import _functional_collectives as collectives
for name in ("sum", "max"):
    model = torch.nn.Identity()
    model.forward = lambda x: collectives.all_reduce(x, name, distributed.group.WORLD)
    with numdiff.record(model, folder / name):
        model(x)
    distributed.barrier()
distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = environment(
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", OMP_NUM_THREADS="1"
    )
    ranks = [subprocess.Popen([sys.executable, "-c", SCRIPT, rank, folder], env=settings) for rank in "01"]
    try:
        assert [each.wait(timeout=200) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    return folder


@pytest.mark.parametrize("new", ["same", "replay"])
def test_each_rank_has_its_part(folder, new):
    result = numdiff.compare(folder / "old", folder / new)
    assert result.passed
    assert {f"0/rank={rank},call=1/grad.param.weight" for rank in "01"} <= {
        each.id for each in result.findings
    }


def test_the_rank_at_fault_is_named(folder):
    assert numdiff.compare(folder / "old", folder / "faulty").first_divergence == "1/rank=1,call=1/output"


def test_the_result_of_a_collective_is_awaited_and_compared(folder):
    failures = numdiff.compare(folder / "sum", folder / "max").failures
    assert [(each.name, each.verdict) for each in failures] == [("output", "values")] * 2


def test_two_recordings_of_one_job_are_not_copies(folder):
    assert not any("copies" in note for note in numdiff.compare(folder / "old", folder / "faulty").notes)


def test_a_missing_rank_never_passes(folder):
    assert numdiff.compare(folder / "alone", folder / "alone").status == 2
    assert not numdiff.compare(folder / "old", folder / "alone").passed


def test_a_snapshot_is_replaced_only_once_every_rank_has_finished(folder):
    assert numdiff.compare(folder / "old", folder / "kept").passed
    assert [each.name for each in folder.glob(".*")] == [".kept.numdiff-new"]
