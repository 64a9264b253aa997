"""Snapshots behind URLs, against a real S3 server."""

import json
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from captures import Captured, capture, digests, write_kernels
from command import numdiff
from object_store import BUCKET, running_store, url
from snapshots import case, changed, normal, verdicts, write, write_plain

from numdiff import NumdiffError, compare, record, render, verify
from numdiff.formats.opening import open_snapshot
from numdiff.report import json_report
from numdiff.snapshot.manifest import ShardPlan, files_of
from numdiff.snapshot.shards import merge_shards
from numdiff.snapshot.storage import connection
from numdiff.snapshot.storage.folder import copy_files
from numdiff.snapshot.storage.remote import RemoteFolder
from numdiff.snapshot.storage.urls import Url
from numdiff.snapshot.writing.writer import open_writer

KERNELS = """
def inputs(rows, rng):
    return {"x": rng.normal((rows, 1024)).requires_grad_()}

def softmax(x):
    assert "s3fs" not in sys.modules and "xxhash" not in sys.modules, "a worker must not need numdiff's packages"
    with open(os.environ["CALLS"], "a") as calls:
        print(len(x), file=calls)
    return x.softmax(-1)

soft = Kernel("soft", inputs=inputs, backends={"eager": softmax}, sweep={"rows": [3, 200]})
"""


@pytest.fixture(scope="module")
def store():
    with running_store() as running:
        yield running


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(connection, "_PAUSES", (0, 0, 0))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "snapshot"


def snapshot(folder, *outputs, **fields):
    write(
        folder, *(case({"eager": {"output": each}}, key=f"n={n}") for n, each in enumerate(outputs)), **fields
    )
    return folder


def failing(method, ending, how=502, times=10**6):
    left = iter(range(times))
    return lambda verb, path: (
        how if verb == method and path.endswith(ending) and next(left, None) is not None else None
    )


def put(source, location, **options):
    """What a capture does, without a worker."""
    opened = open_snapshot(source)
    with open_writer(Url(location), **options) as writer:
        kept = writer.earlier.manifest.cases if writer.earlier else []
        writer.begin(opened.manifest, kept)
        for each in opened.manifest.cases:
            if each not in kept:
                copy_files(opened.folder, files_of(each), writer.root)
                writer.add(each)
        writer.finish(opened.manifest)


def test_capture_resume_replay_and_compare_in_the_store(store, tmp_path):
    kernels, env = write_kernels(tmp_path, KERNELS), {"CALLS": str(tmp_path / "calls")}
    with store.watched(failing("PUT", "rows=200/eager-bwd.safetensors", 403)):
        failed = capture(kernels, url("old"), env=env, status=2)
    assert f"cannot write {url('old')}/soft/rows=200/eager-bwd.safetensors" in failed.said
    assert "manifest.json" not in store.keys("old")
    assert "incomplete (1 of 2 cases)" in compare(url("old"), url("old")).incomplete[0]

    (tmp_path / "calls").unlink()
    with store.watched() as log:
        capture(kernels, url("old"), "--resume", env=env)
    assert set((tmp_path / "calls").read_text().split()) == {"200"}
    assert [each.path for each in log if each.method == "PUT"][-1] == f"/{BUCKET}/old/manifest.json"
    old = Captured(store.download("old", tmp_path / "old"))
    assert store.keys("old") == sorted({"manifest.json", *(file for file, _ in digests(old))})

    kernels.write_text(kernels.read_text().replace("rng.normal((rows, 1024))", "torch.ones(rows, 1024)"))
    secret = f"s3://someone:hunter2/hunter2@{BUCKET}"
    new = capture(kernels, f"{secret}/new", "--inputs-from", f"{secret}/old", "--verify", env=env)
    report = numdiff("compare", f"{secret}/old", f"{secret}/new", "--exact", "--json", "-", status=0)
    assert json.loads(report.stdout)["counts"] == {"identical": 6}
    assert (
        "hunter2" not in new.said + report.stdout + report.stderr + store.read("new/manifest.json").decode()
    )
    assert verify(url("new")).passed


def test_equal_snapshots_with_trusted_digests_move_under_a_hundredth_of_their_bytes(store, tmp_path):
    values = [normal(400, 1024, seed=seed) for seed in range(3)]
    sides = [store.upload(snapshot(tmp_path / name, *values), f"trust-{name}") for name in ("old", "new")]
    with store.watched() as whole:
        assert "trust-digests" not in render(compare(*sides))
    with store.watched() as trusting:
        result = numdiff("compare", *sides, "--trust-digests", "--json", "-", status=0)
    stored = 2 * sum(each.nbytes for each in values)
    assert sum(each.sent for each in trusting) < stored / 100 < stored < sum(each.sent for each in whole)
    note = "--trust-digests: 6 tensors were taken as identical"
    assert note in result.stderr and note in json.loads(result.stdout)["notes"][0]


def test_trusted_digests_hide_no_difference_lost_file_or_lack_of_evidence(store, tmp_path):
    one, nan = normal(300), np.full(300, np.nan, np.float32)
    old = snapshot(tmp_path / "old", one, one, one, one, nan)
    new = snapshot(tmp_path / "new", one, changed(one, 7, 99), one, one, nan)
    next(new.glob("op/n=2/eager*")).unlink()
    next(new.glob("op/n=3/eager*")).write_bytes(b"short")
    sides = old, store.upload(new, "hiding")
    found = compare(*sides, trust_digests=True)
    assert [each.verdict for each in found.findings] == [
        "identical",
        "values",
        "corrupt",
        "corrupt",
        "uncovered",
    ]
    assert found.findings == compare(*sides).findings


def test_small_tensors_share_requests(store, folder):
    write(folder, case({"eager": {f"output.{n}": normal(64, seed=n) for n in range(500)}}))
    location = store.upload(folder, "small")
    with store.watched() as log:
        assert compare(folder, location).counts == {"identical": 500}
    assert len(log) <= 10


def test_many_cases_share_their_listings(store, folder):
    location = store.upload(snapshot(folder, *[normal(9)] * 40), "many")
    with store.watched() as log:
        assert compare(folder, location, trust_digests=True).counts == {"identical": 40}
    assert len(log) <= 20


def test_accept_changes_a_remote_baseline(store, tmp_path):
    baseline = store.upload(snapshot(tmp_path / "old", normal(9), normal(9)), "accepting")
    new = snapshot(tmp_path / "new", normal(9), normal(9, seed=1))
    assert "op/n=1/eager/output" in numdiff("explain", baseline, new, "op/n=1/eager/output").stdout
    numdiff("accept", baseline, new, "--reason", "reviewed", status=0)
    assert compare(baseline, new, exact=True).passed
    numdiff("show", baseline, "--check", status=0)


def test_a_model_is_recorded_to_a_url_and_replayed_from_it(store):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    for name, old in (("recorded", None), ("replayed", url("recorded"))):
        with record(model, url(name), inputs_from=old):
            model(torch.ones(2, 4)).sum().backward()
    assert compare(url("recorded"), url("replayed"), exact=True).passed


def test_a_large_file_is_read_in_ranges_and_in_bounded_memory(store):
    data = np.random.default_rng(0).bytes(20 << 20)
    store.write("large/file", data)
    folder = RemoteFolder(Url(url("large")), cached_bytes=5 << 20)
    spans = [(0, 0), (3, 9), (65530, 65540), (1 << 20, 9 << 20), (len(data) - 1, len(data))]
    with store.watched() as log:
        assert all(folder.read("file", *span).tobytes() == data[slice(*span)] for span in spans)
    assert max(each.sent for each in log) < 5 << 20
    tracemalloc.start()
    for start in range(0, len(data), 1 << 20):
        folder.read("file", start, start + (1 << 20))
    ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/aiohttp/streams.py")])
    tracemalloc.stop()
    assert sum(trace.size for trace in ours.traces) < 10 << 20


@pytest.mark.parametrize("how", [502, "short"])
def test_a_failed_read_is_retried_and_then_an_error(store, folder, how):
    location = store.upload(snapshot(folder, normal(300)), f"flaky{how}")
    name = next(folder.glob("op/n=0/eager*")).name
    with store.watched(failing("GET", name, how, times=2)):
        assert compare(folder, location).passed
    with store.watched(failing("GET", name, how)), pytest.raises(NumdiffError, match=f"{name} in 4 attempts"):
        compare(folder, location)


def test_force_keeps_the_old_snapshot_until_the_new_one_is_whole(store, tmp_path):
    old = snapshot(tmp_path / "old", normal(9), normal(9), normal(9))
    new = snapshot(tmp_path / "new", normal(9, seed=1), normal(9, seed=2))
    place = url("forced")
    with store.watched(failing("PUT", "n=1/inputs.safetensors", times=2)):
        put(old, place)
    store.write("forced/notes.txt", b"mine")
    with pytest.raises(NumdiffError, match="already holds a snapshot"):
        put(new, place)
    with store.watched(failing("PUT", "files/op/n=1/inputs.safetensors")), pytest.raises(NumdiffError):
        put(new, place, force=True)
    assert compare(old, place, exact=True).passed
    with store.watched(failing("PUT", "forced/op/n=1/inputs.safetensors")), pytest.raises(NumdiffError):
        put(new, place, resume=True)
    assert compare(new, place).status == 2 and compare(old, place).status != 0
    put(new, place, resume=True)
    assert compare(new, place, exact=True).passed
    files = [file.relative_to(new).as_posix() for file in new.rglob("*") if file.is_file()]
    assert store.keys("forced") == sorted([*files, "notes.txt"])


def test_other_data_and_a_later_capture_are_left_alone(store, folder):
    source = snapshot(folder, normal(9))
    store.write("theirs/data.csv", b"1")
    with pytest.raises(NumdiffError, match="is not empty and is not a snapshot"):
        put(source, url("theirs"), force=True)
    with pytest.raises(NumdiffError, match="bucket does not exist"):
        put(source, "s3://mistyped/old")
    manifest = open_snapshot(source).manifest
    with open_writer(Url(url("raced"))) as first:
        first.begin(manifest, [])
        put(source, url("raced"), force=True)
        with pytest.raises(NumdiffError, match="another capture has begun"):
            first.finish(replace(manifest, cases=[]))
    assert compare(source, url("raced")).passed


def test_shards_merge_from_and_to_urls(store, tmp_path):
    parts = []
    for n in (0, 1):
        cases = case({"eager": {"output": normal(9)}}, key=f"n={n}")
        write(tmp_path / f"p{n}", cases, shard=[n + 1, 2], part=ShardPlan("plan", 2, [n]))
        parts.append(open_snapshot(store.upload(tmp_path / f"p{n}", f"part{n}")))
    merge_shards(parts, Url(url("merged")))
    assert compare(snapshot(tmp_path / "whole", normal(9), normal(9)), url("merged/"), exact=True).passed


def test_plain_files_and_folders_are_read_at_urls(store, tmp_path):
    write_plain(tmp_path / "a.safetensors", w=normal(9))
    np.save(tmp_path / "b.npy", normal(9))
    location = store.upload(tmp_path, "plain")
    assert verdicts(compare(tmp_path, location)) == {"a/w": "identical", "b": "identical"}
    assert compare(tmp_path / "b.npy", f"{location}/b.npy").passed
    with pytest.raises(NumdiffError, match=f"{url('pla')} does not exist"):
        open_snapshot(url("pla"))


def test_credentials_reach_the_store_but_no_report_or_message(store, tmp_path):
    store.upload(snapshot(tmp_path / "old", normal(9)), "secret")
    write(tmp_path / "new", case({"eager": {"output": normal(9)}}, key="n=0", inputs={"x": normal(4)}))
    location = f"s3://someone:hunter22@{BUCKET}/secret?token=hunter33"
    with store.watched() as log:
        result = compare(location, tmp_path / "new")
    assert all("Credential=someone/" in each.signer for each in log)
    said = render(result) + json_report.render(result)
    with store.watched(failing("GET", "")), pytest.raises(NumdiffError) as error:
        compare(location, tmp_path / "new")
    assert f"--inputs-from {url('secret')}" in said and "hunter" not in said + str(error.value)


def test_a_web_address_keeps_its_signature_for_every_file(store, folder):
    store.upload(snapshot(folder, normal(9)), "web")
    for key in store.keys("web"):
        store.client.put_object_acl(Bucket=BUCKET, Key=f"web/{key}", ACL="public-read")
    location = f"{store.endpoint}/{BUCKET}/web?sig=hunter22"
    result = compare(folder, location)
    assert result.passed and "hunter22" not in render(result)
    with store.watched(lambda *_: 503), pytest.raises(NumdiffError, match="in 4 attempts") as error:
        compare(folder, location)
    assert "hunter22" not in str(error.value)


def test_a_missing_driver_gets_one_message(store):
    script = "import sys; sys.modules['s3fs'] = None; from numdiff.cli.app import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "show", url("old")], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert result.stderr == f"error: {url('old')} needs a driver that is not installed: pip install s3fs\n"


def test_a_local_comparison_imports_none_of_this(folder):
    script = "import sys, numdiff; numdiff.compare(*sys.argv[1:]); print(*sys.modules)"
    snapshot(folder, normal(9))
    loaded = subprocess.check_output([sys.executable, "-c", script, folder, folder], text=True).split()
    assert {"fsspec", "ray", "numdiff.cluster", "numdiff.snapshot.storage.remote"}.isdisjoint(loaded)
