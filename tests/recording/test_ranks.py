"""Two ranks record a distributed model, which is compared with one process and with other kinds of parallelism."""

import json
import shutil
import subprocess
import sys
from fnmatch import fnmatch

import pytest
import safetensors.numpy
from command import ROOT, environment
from command import numdiff as command

import numdiff
from numdiff.formats.opening import open_snapshot
from numdiff.snapshot.integrity import manifest_digest

KINDS = ["tp", "sp", "hand", "fsdp", "ddp"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = environment(
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", OMP_NUM_THREADS="1"
    )
    script = ROOT / "tests" / "support" / "ranked_models.py"
    subprocess.run([sys.executable, script, folder], env=settings, timeout=300, check=True)
    return folder


@pytest.fixture
def compare(folder):
    return lambda old, new, **options: numdiff.compare(folder / old, folder / new, **options)


def facts(folder, rank):
    return json.loads((folder / f"facts-{rank}.json").read_text())


def causes(result):
    return [each.id for each in result.failures if not each.follows]


@pytest.mark.parametrize("kind", [*KINDS, "ddp-same-data"])
def test_ranks_pass_against_one_process(compare, kind):
    result = compare("single", kind, strict=True)
    assert result.passed, numdiff.render(result)
    judged = {each.id for each in result.findings if each.is_evidence}
    for name in (
        "mlp.act/call=1/output",
        "mlp.up/call=1/grad.param.weight",
        "head/call=1/grad.param.bias.total",
    ):
        assert name in judged
    assert not any(each.warnings for each in result.findings)


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_divergence_names_the_module_and_the_rank(compare, kind):
    result = compare("single", f"{kind}-fault")
    assert causes(result) == [result.first_divergence] == ["mlp.act/rank=1,call=1/output"]


@pytest.mark.parametrize(
    ("old", "new"), [("tp", "fsdp"), ("ddp", "fsdp"), ("hand", "sp"), ("fsdp", "single")]
)
def test_kinds_of_parallelism_are_compared_with_each_other(compare, old, new):
    assert compare(old, new, strict=True).passed
    assert compare(f"{old}-fault", new).first_divergence.startswith("mlp.act/rank=")


@pytest.mark.parametrize("kind", ["tp", "fsdp"])
def test_the_steps_of_an_optimizer_pass_against_one_process(compare, kind):
    result = compare("single-steps", f"{kind}-steps", strict=True)
    assert result.passed, numdiff.render(result)
    assert "mlp.up.weight/optimizer_step=2/update" in {
        each.id for each in result.findings if each.is_evidence
    }
    assert not result.warnings


def test_a_shard_that_is_not_updated_fails_at_its_step_and_rank(compare):
    assert causes(compare("single-steps", "fsdp-frozen")) == ["head.bias/rank=1,optimizer_step=1/update"]


def test_several_backward_passes_add_up_on_dtensors(compare):
    assert compare("single-twice", "sp-twice", strict=True).passed


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rank", [0, 1])
def test_recording_adds_no_collective_and_changes_no_gradient(folder, kind, rank):
    plain, recorded = facts(folder, rank)[kind]
    assert plain[0] > 0
    assert recorded == plain


@pytest.mark.parametrize(
    ("new", "first"),
    [
        ("tp-replica", "head/rank=1,call=1/output"),
        ("sp-drifted", "norm/rank=1,call=1/inputs/param.weight"),
        ("hand-unreduced", "mlp/rank=?,call=1/output"),
        ("hand-unreduced-gradient", "mlp/rank=?,call=1/grad.input.0"),
        ("unreduced", "head/rank=?,call=1/grad.param.*.total"),
    ],
)
def test_replicas_that_disagree_fail(compare, new, first):
    result = compare("single", new)
    assert fnmatch(result.first_divergence, first)
    assert "replicas disagree" in result.failures[0].reason
    assert not compare(new, "single").passed


def test_replicas_of_a_weight_fail_even_if_old_has_the_same_fault(compare):
    assert causes(compare("sp-drifted", "sp-drifted")) == ["norm/rank=1,call=1/inputs/param.weight"]


def test_replicas_of_an_average_are_not_taken_for_terms_of_the_sum(compare):
    assert compare("single", "hand-averaged").first_divergence == "mlp/rank=0,call=1/output"


def test_a_summed_loss_fails_only_where_the_gradients_are_averaged(compare):
    failures = compare("single-summed", "ddp-summed").failures
    assert len(failures) == 7
    assert all(each.name.endswith(".total") for each in failures)


@pytest.mark.parametrize("old", ["single", "fsdp"])
def test_a_gradient_that_is_never_reduced_does_not_pass(compare, old):
    result = compare(old, "fsdp-unreduced")
    assert result.status == 2
    assert {(each.kernel, each.name) for each in result.unsettled} == {
        ("mlp.up", f"grad.param.{name}.total") for name in ("weight", "bias")
    }
    (finding,) = compare(old, "fsdp-unreduced", only=[result.unsettled[0].id]).findings
    assert finding.reason.startswith("new has no .grad") and "zero_grad" in finding.advice
    assert compare(old, "fsdp-unreduced", only=["head"]).passed


@pytest.mark.parametrize(
    ("old", "new"), [("ddp-zeroed", "single"), ("ddp-zeroed", "ddp"), ("ddp", "ddp-replay")]
)
def test_a_reduction_that_cannot_be_seen_is_a_warning(compare, old, new):
    result = compare(old, new)
    assert result.passed and "was not compared" in result.warnings[0]


@pytest.mark.parametrize("new", ["two-dtypes", "one-empty"])
def test_replicas_in_two_dtypes_or_shapes_fail(compare, new):
    (failure,) = compare("single-identity", new).failures
    assert "do not fit together" in failure.reason


@pytest.mark.parametrize("id", ["head/rank=1,call=1/output", "head/call=1/output"])
def test_an_id_works_with_and_without_its_rank(compare, tmp_path, id):
    printed, policy = "head/rank=1,call=1/output", tmp_path / "policy.toml"
    assert [each.id for each in compare("single", "tp-replica", only=[id]).findings] == [printed]
    waiver = "reason = 'known'\nexpires = 2999-01-01\nmin_sqnr = 30"
    for table, keys, verdict in (("rule", "rtol = 0.02", "close"), ("waiver", waiver, "waived")):
        policy.write_text(f"[[{table}]]\nmatch = '{id}'\n{keys}")
        result = compare("single", "tp-replica", only=[id], policy=policy)
        assert result.counts == {verdict: 1} and not result.warnings


def test_a_rule_for_all_of_one_rank_does_not_reach_joined_tensors(compare, tmp_path):
    (policy := tmp_path / "policy.toml").write_text("[[rule]]\nmatch = '*/rank=0,*'\nignore = true")
    result = compare("single", "tp-fault", policy=policy)
    assert result.failures and "matches nothing" in result.warnings[0]


def test_an_edited_replica_is_judged_and_a_lost_one_is_corrupt(folder, tmp_path):
    copy = shutil.copytree(folder / "tp", tmp_path / "tp")
    (file,) = (copy / "head" / "rank=1,call=1").glob("*-output.safetensors")
    safetensors.numpy.save_file({"output": 2 * safetensors.numpy.load_file(file)["output"]}, file)
    assert numdiff.compare(folder / "single", copy).first_divergence == "head/rank=1,call=1/output"
    file.unlink()
    assert numdiff.compare(folder / "single", copy).failures[0].verdict == "corrupt"


def test_explain_show_and_release_work_on_joined_ranks(folder, compare):
    sides = folder / "single", folder / "tp-fault"
    assert "rank 1" in command("explain", *sides, compare(*sides).first_divergence, status=1).stdout
    assert "shard 1 of dimension 0" in command("show", sides[1], "mlp.up/*", "--check", status=0).stdout
    checklist = numdiff.release(folder / "single", folder / "tp").checklist
    assert checklist.digests["new"] == manifest_digest(open_snapshot(folder / "tp"))
    assert {"complete", "intact", "inputs", "tolerance"}.isdisjoint(item.key for item in checklist.open_items)


@pytest.mark.parametrize("new", ["ddp", "ddp-replay"])
def test_ranks_that_are_split_alike_are_compared_one_by_one(compare, new):
    result = compare("ddp", new)
    assert result.passed
    assert {f"head/rank={rank},call=1/grad.param.weight" for rank in "01"} <= {
        each.id for each in result.findings
    }


def test_the_rank_at_fault_is_named(compare):
    result = compare("ddp", "ddp-fault")
    assert result.first_divergence == "mlp.act/rank=1,call=1/output"
    assert not any("copies" in note for note in result.notes)


def test_a_replay_leaves_out_a_module_that_communicates(compare):
    result = compare("hand", "hand-replay")
    assert [each.id for each in result.unsettled] == [f"mlp/rank={rank},call=1" for rank in "01"]
    assert {each.case for each in result.failures} == {"mlp.act/rank=1,call=1"}


@pytest.mark.parametrize("rank", [0, 1])
def test_what_cannot_work_is_refused_before_the_block_on_every_rank(folder, rank):
    words = ["cannot be replayed", "cannot be replayed", "needs the same ranks", "already holds"]
    for word, said in zip(words, facts(folder, rank)["refusals"], strict=True):
        assert word in said
    assert not (folder / "never").exists()


def test_the_result_of_a_collective_is_awaited_and_compared(compare):
    assert [(each.name, each.verdict) for each in compare("sum", "max").failures] == [
        ("output", "values")
    ] * 2


def test_a_missing_rank_never_passes(compare):
    assert compare("alone", "alone").status == 2
    assert not compare("kept", "alone").passed
    assert not compare("single", "alone").passed


def test_a_snapshot_is_replaced_only_once_every_rank_has_finished(folder, compare):
    assert compare("single", "kept").passed
    assert [each.name for each in folder.glob(".*")] == [".kept.numdiff-new"]


def test_the_edge_of_a_shard_is_not_taken_for_that_of_a_loop(compare):
    said = numdiff.render(compare("single", "tp-fault"))
    assert "scale factor of 1.01" in said and "onward" not in said
