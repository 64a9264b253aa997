import json
import shutil

import pytest
from captures import Captured, capture, write_kernels
from command import numdiff
from snapshots import case, normal, write

from numdiff import NumdiffError, compare
from numdiff.formats.opening import open_snapshot
from numdiff.snapshot.manifest import ShardPlan
from numdiff.snapshot.shards import merge_shards

KERNELS = """
def inputs(n, rng):
    return {"x": rng.normal(n).requires_grad_()}

z = Kernel("z", inputs=inputs, backends={"eager": lambda x: x.sin()}, sweep={"n": [3, 900, 40]})
a = Kernel("a", inputs=vector, backends={"eager": lambda x: x.cos()})
"""


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != "manifest.json")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def test_merged_shards_are_the_unsharded_snapshot_and_a_lone_one_never_passes(tmp_path):
    kernels = write_kernels(tmp_path, KERNELS)
    whole = capture(kernels, tmp_path / "whole")
    parts = [capture(kernels, tmp_path / f"part{n}", "--shard", f"{n}/2").path for n in (2, 1)]
    assert "merged 2 shards" in numdiff("merge", *parts, "-o", tmp_path / "merged", status=0).stdout
    merged = Captured(tmp_path / "merged")
    assert contents(merged.path) == contents(whole.path)
    own = {"id": None, "created": None}
    assert merged.manifest | own == whole.manifest | own
    assert compare(whole.path, merged.path, exact=True).passed
    assert compare(parts[0], parts[0]).status == 2
    refused = capture(kernels, parts[0], "--shard", "1/2", "--resume", status=2)
    assert "--shard changed from 2/2 to 1/2" in refused.said


def test_a_shard_past_the_last_case_is_empty_and_whole(tmp_path):
    empty = capture(write_kernels(tmp_path, KERNELS), tmp_path / "part", "--shard", "9/9").manifest
    assert empty["complete"] and empty["cases"] == [] and empty["part"]["total"] == 4


@pytest.fixture
def parts(tmp_path):
    """Four shards of three cases."""
    for number, places in enumerate([[2], [0], [1], []], 1):
        cases = [case({"eager": {"output": normal(50, seed=place)}}, key=f"n={place}") for place in places]
        environment = {"torch": {"version": "2.13.0"}, "device": {"type": "cuda", "name": "H100"}}
        fields = {"shard": [number, 4], "part": ShardPlan("plan", 3, places), "environment": environment}
        write(tmp_path / f"p{number}", *cases, **fields)
    return [tmp_path / f"p{number}" for number in (1, 2, 3, 4)]


def merged(parts, **options):
    return merge_shards(list(map(open_snapshot, parts)), parts[0].parent / "out", **options)


def edit(part, change):
    manifest = json.loads((part / "manifest.json").read_text())
    change(manifest)
    (part / "manifest.json").write_text(json.dumps(manifest))


def test_cases_come_in_the_order_of_the_whole_plan(parts):
    manifest, notes = merged(parts[::-1])
    assert [each.key for each in manifest.cases] == ["n=0", "n=1", "n=2"] and not notes
    assert open_snapshot(parts[0].parent / "out").incomplete is None


def test_missing_and_overlapping_shards_are_named(parts):
    with pytest.raises(NumdiffError, match="shards 2/4, 4/4 are missing"):
        merged(parts[::2])
    twin = shutil.copytree(parts[1], parts[1].with_name("twin"))
    with pytest.raises(NumdiffError, match=r"overlap: shard 2/4 is in \S+p2 and in \S+twin"):
        merged([*parts, twin])
    assert not (parts[0].parent / "out").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda m: m["environment"]["torch"].update(version="2.9"),
            r"torch.version is 2.13.0 in \S+p1 and 2.9 in",
        ),
        (lambda m: m["environment"].update(triton={"version": "3.7"}), "triton.version is absent in"),
        (lambda m: m["environment"]["device"].update(type="cpu"), "device.type is cuda"),
        (lambda m: m.update(numdiff="0.0.1"), "numdiff's version"),
        (lambda m: m.update(request={"repeat": 5}), r"--repeat is the default in \S+ and 5 in"),
        (lambda m: m.update(shard=[2, 5]), "the number of shards is 4"),
        (lambda m: m["part"].update(plan="other"), "different sweeps"),
        (lambda m: m["part"].update(places=[1]), "cases are missing"),
        (lambda m: m["cases"][0].update(key="n=1"), "overlap: op/n=1 is in"),
        (lambda m: m.update(complete=False), "p2 is incomplete"),
        (lambda m: m.update(shard=None), "p2 is not a shard"),
        (lambda m: m.update(shard=[]), "p2 is damaged"),
    ],
)
def test_a_part_of_another_capture_is_refused_with_what_differs(parts, change, message):
    edit(parts[1], change)
    with pytest.raises(NumdiffError, match=message):
        merged(parts)


def test_other_hardware_is_merged_but_never_silently(parts):
    edit(parts[1], lambda manifest: manifest["environment"]["device"].update(name="H200"))
    manifest, notes = merged(parts)
    assert manifest.environment["device"]["name"] == "H100 and H200"
    assert notes == ["the cases ran on machines that differ in device.name: H100 and H200"]


def test_a_flipped_bit_stops_the_merge_and_a_fixed_part_resumes_it(parts):
    file = next(parts[2].glob("op/n=1/eager*"))
    sound = file.read_bytes()
    file.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    with pytest.raises(NumdiffError, match=r"op/n=1 in \S+p3 are damaged"):
        merged(parts)
    out = parts[0].parent / "out"
    assert compare(out, out).status == 2
    file.write_bytes(sound)
    merged(parts, resume=True)
    assert compare(out, out).passed


def test_a_part_is_never_the_destination(parts):
    with pytest.raises(NumdiffError, match="one of the parts"):
        merge_shards(list(map(open_snapshot, parts)), parts[0], force=True)


def test_shards_that_imported_different_code_late_are_refused(parts):
    edit(parts[1], lambda manifest: manifest.update(sources={"./late.py": "a", "/site-packages/yaml": "a"}))
    edit(parts[2], lambda manifest: manifest.update(sources={"./late.py": "b", "/site-packages/yaml": "b"}))
    with pytest.raises(NumdiffError, match=r"late.py differs between \S+p2 and \S+p3"):
        merged(parts)
    edit(parts[2], lambda manifest: manifest["sources"].update({"./late.py": "a"}))
    assert merged(parts)[0].sources == {"./late.py": "a", "/site-packages/yaml": ""}
