import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from command import numdiff as command
from gating import EARLIER, X, edit_manifest, every_verdict, flip_last_byte, policy, twice, waiver
from snapshots import ENVIRONMENT, case, changed, crashed, run, tensor, write, write_plain

import numdiff
from numdiff.formats.opening import open_snapshot
from numdiff.gate.accepting import accept
from numdiff.gate.items import TITLES
from numdiff.report import json_report, junit, markdown

POLICY = """
[release]
kernels = ["op"]
backends = ["triton"]
dtypes = ["fp32"]
backward = true
device = "H100"
upgrade = { triton = "3.6 -> 3.7" }
""" + waiver(match="none")
GOOD = {"output": X, "grad.x": X}
UPGRADED = {**ENVIRONMENT, "triton": {"version": "3.7.1"}, "git": {"commit": "abc"}}


def sides(folder, second=None, *, old=None, new=None, inputs=None, **fields):
    """Two cases each: the first gives the evidence, and the second is there to go wrong."""
    good = twice(GOOD)
    first = write(folder / "old", case({"triton": old or good}), case({"eager": good}, key="n=2"))
    cases = case({"triton": new or old or good}), case({"eager": second or good}, key="n=2", inputs=inputs)
    return first, write(folder / "new", *cases, **{"environment": UPGRADED, **fields})


def released(folder, old, new, text=POLICY):
    result = numdiff.release(old, new, policy=policy(folder, text))
    return result, {item.key: item.state for item in result.checklist.items if item.state != "ticked"}


def evidence(result, key):
    return "; ".join(next(item for item in result.checklist.items if item.key == key).evidence)


def test_a_good_release_has_every_item_ticked(tmp_path):
    result, unticked = released(tmp_path, *sides(tmp_path))
    assert (result.status, unticked, len(result.checklist.items)) == (0, {}, 16)
    assert evidence(result, "upgrade") == "triton.version: 3.6.0 -> 3.7.1"


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("inputs", {"inputs": {"x": X}}),
        ("missing", {"second": twice({"output": X})}),
        ("types", {"second": twice(GOOD | {"output": X.astype(np.float64)})}),
        ("types", {"second": twice(GOOD | {"output": X[:2]})}),
        ("nonfinite", {"second": twice(GOOD | {"output": changed(X, (0, 0), np.nan)})}),
        ("crashes", {"second": crashed()}),
        ("mutation", {"second": twice(GOOD | {"mutated.x": X})}),
        ("determinism", {"second": twice(GOOD | {"output": tensor(X, repeats=[X + 1])})}),
        ("tolerance", {"second": twice(GOOD | {"output": X + 1})}),
        ("coverage", {"old": twice({"output": X})}),
        ("coverage", {"old": twice({"output": X, "grad.x": X * np.nan})}),
        ("coverage", {"old": run(skipped="no such GPU")}),
        ("coverage", {"old": crashed()}),
        ("device", {"new": twice(GOOD, interpreted=True)}),
        ("upgrade", {"environment": ENVIRONMENT}),
        ("upgrade", {"environment": {**UPGRADED, "triton": {"version": "3.70.0"}}}),
        ("environment", {"environment": {**UPGRADED, "flags": {"cuda.matmul.allow_tf32": True}}}),
        ("environment", {"second": twice(GOOD, flags={"cuda.matmul.allow_tf32": True})}),
    ],
)
def test_each_item_fails_alone_on_a_change_to_the_snapshots(tmp_path, key, changes):
    result, unticked = released(tmp_path, *sides(tmp_path, **changes))
    assert (result.status, result.passed, unticked) == (1, False, {key: "failed"})
    assert [bool(item.why and item.advice) for item in result.checklist.items] == [
        item.key == key for item in result.checklist.items
    ]


@pytest.mark.parametrize(
    ("key", "was", "now", "said"),
    [
        ("coverage", '["op"]', '["op", "attention"]', "no captured kernel matches attention"),
        (
            "coverage",
            '["triton"]',
            '["triton", "compile"]',
            "the forward pass of the kernel op was not compared in float32 on the backend compile",
        ),
        (
            "coverage",
            '["fp32"]',
            '["fp32", "bf16"]',
            "backward pass of the kernel op was not compared in bfloat16",
        ),
        (
            "coverage",
            "[[waiver]]",
            "[[release.require]]\nbackends = 'x'\n[[waiver]]",
            "kernel op was not compared on the backend x",
        ),
        ("device", "H100", "H10", "op ran on NVIDIA H100, not on H10"),
        ("device", "H100", "cpu", "not on cpu"),
        ("upgrade", "3.6 ->", "3.5 ->", "is 3.6.0 in old, where 3.5 is expected"),
        ("upgrade", '" }', '", tourch = "*" }', "tourch.version is recorded on neither side"),
        ("waivers", "[[waiver]]", waiver(expires=EARLIER) + "[[waiver]]", "waiver 1: expired"),
    ],
)
def test_each_item_fails_alone_on_a_change_to_the_policy(tmp_path, key, was, now, said):
    result, unticked = released(tmp_path, *sides(tmp_path), POLICY.replace(was, now))
    assert (result.status, unticked) == (1, {key: "failed"})
    assert said in evidence(result, key)


def test_an_edit_that_compare_cannot_see_is_not_intact(tmp_path):
    old, new = sides(tmp_path)
    for side in (old, new):
        flip_last_byte(side / "op/n=1/triton-fwd.safetensors")
    assert numdiff.compare(old, new, policy=[]).passed
    assert released(tmp_path, old, new)[1] == {"intact": "failed"}


def test_copies_and_accepted_results_are_not_separate(tmp_path):
    old, new = sides(tmp_path, twice(GOOD | {"output": X + 1}))
    copy = shutil.copytree(old, tmp_path / "copy")
    assert released(tmp_path, old, copy, "")[1]["separate"] == "failed"
    command("accept", old, new, "--only", "op/n=2", status=0)
    assert released(tmp_path, old, new)[1] == {"separate": "failed"}
    assert released(tmp_path, copy, old, "")[1]["separate"] == "failed"


@pytest.mark.parametrize(
    ("key", "changes"), [("complete", {"shard": [1, 2]}), ("determinism", {"second": run(GOOD)})]
)
def test_an_item_without_evidence_is_not_ticked(tmp_path, key, changes):
    result, unticked = released(tmp_path, *sides(tmp_path, **changes))
    assert (result.status, unticked) == (2, {key: "unproven"})
    assert (
        numdiff.render(result)
        .splitlines()[-1]
        .startswith(f"UNPROVEN  15 of 16 items ticked (open: {TITLES[key]})")
    )


def test_nothing_about_results_is_ticked_when_nothing_was_compared(tmp_path):
    old, new = (write(tmp_path / side, case({"triton": crashed()})) for side in ("old", "new"))
    result, _ = released(tmp_path, old, new, "[release]\ndevice = 'gpu'")
    ticked = {item.key for item in result.checklist.items if item.state == "ticked"}
    assert (result.status, ticked) == (2, {"complete", "intact", "separate", "environment"})


def test_plain_files_prove_too_little_for_a_release(tmp_path):
    result, unticked = released(
        tmp_path, *(write_plain(tmp_path / f"{n}.safetensors", y=X) for n in "ab"), ""
    )
    assert result.status == 2
    lacking = {key for key, state in unticked.items() if state == "unproven"}
    assert lacking == {"intact", "separate", "inputs", "mutation", "determinism", "environment"}


def test_a_cases_dtype_is_its_axis_and_its_device_its_own(tmp_path):
    old, new = sides(tmp_path)
    cases = open_snapshot(new).manifest.cases
    edit_manifest(new, cases=[replace(each, params={"dtype": "bfloat16"}, device="cpu") for each in cases])
    assert released(tmp_path, old, new)[1] == {"coverage": "failed", "device": "failed"}


def test_allowed_changes_and_waived_findings_are_ticked_and_shown(tmp_path):
    environment = {**UPGRADED, "cpu": {"threads": 4}}
    old, new = sides(tmp_path, twice(GOOD | {"output": X + np.float32(0.5)}), environment=environment)
    text = POLICY.replace("[release]", "[release]\nmay_change = 'cpu'").replace('"none"', '"op/n=2"')
    result, unticked = released(tmp_path, old, new, text)
    assert (result.status, unticked) == (0, {})
    assert evidence(result, "tolerance") == "passes only because of 1 waived failure"
    assert "allowed: cpu.threads: unset -> 4" in evidence(result, "environment")


def test_a_loosened_or_narrowed_release_says_so(tmp_path):
    old, new = sides(tmp_path, twice(GOOD | {"output": X + 1}))
    result = numdiff.release(old, new, policy=policy(tmp_path, POLICY), atol=2, only="op")
    assert result.passed
    assert evidence(result, "tolerance").endswith("4 held to the flags (atol 2)")
    assert "narrowed by --only" in numdiff.render(result).splitlines()[-1]


def test_what_a_filter_leaves_out_is_not_covered(tmp_path):
    old, new = sides(tmp_path, twice({"output": X}))
    result = numdiff.release(old, new, policy=policy(tmp_path, POLICY), only="op/n=1")
    assert "not covered\n  --only left out 2 results of old, in op\n" in numdiff.render(result)
    assert evidence(result, "missing").endswith("apart from what is not covered")


def test_a_failed_item_does_not_deny_that_numbers_were_judged(tmp_path):
    result, _ = released(tmp_path, *sides(tmp_path, environment=ENVIRONMENT))
    assert "(open: Required upgrade); 4 tensors: 4 identical" in numdiff.render(result).splitlines()[-1]


def with_unjudged(folder, before, after, reference=None):
    good = case({"triton": twice(GOOD)})
    old = write(folder / "old", good, *[case({"mine": before}, key="n=2")] * bool(before))
    added = case({"mine": twice(after)}, key="n=2", reference=reference)
    return old, write(folder / "new", good, added, environment=UPGRADED)


@pytest.mark.parametrize(("factor", "unticked"), [(1, {}), (1.5, {"tolerance": "failed"})])
def test_a_case_that_old_lacks_is_held_to_its_reference(tmp_path, factor, unticked):
    good = case({"triton": twice(GOOD)})
    backends = {"eager": twice({"output": X}), "mine": twice({"output": X * np.float32(factor)})}
    added = case(backends, key="n=2", reference={"output": X.astype(float)})
    old, new = write(tmp_path / "old", good), write(tmp_path / "new", good, added, environment=UPGRADED)
    result, found = released(tmp_path, old, new)
    assert found == unticked and ("op/n=2/mine/output" in evidence(result, "tolerance")) == bool(unticked)
    assert "1 added and not compared" in numdiff.render(result).splitlines()[-1]
    said = command("accept", old, new, status=0).stdout
    assert ("fails 1 of those added" in said.splitlines()[-1]) == bool(unticked)


@pytest.mark.parametrize("before", [None, crashed(), run(skipped="no"), twice({"output.0": X})])
def test_a_nan_in_a_result_that_old_lacks_is_new(tmp_path, before):
    both = with_unjudged(tmp_path, before, {"output.0": X, "output.1": changed(X, (0, 0), np.nan)})
    result, unticked = released(tmp_path, *both)
    unjudged = {"tolerance": "unproven"} if before == crashed() else {}
    assert (result.status, unticked) == (1, {"nonfinite": "failed"} | unjudged)
    assert evidence(result, "nonfinite") == "op/n=2/mine/output.1: 1 in a result that old lacks"
    assert released(tmp_path, *both, POLICY + "[[rule]]\nmatch = '*/output.1'\nignore = true")[1] == unjudged


@pytest.mark.parametrize(
    ("value", "true", "passed"),
    [(np.nan, np.nan, True), (-np.inf, -np.inf, True), (-np.inf, None, True), (np.inf, 1, False)],
)
def test_the_reference_says_whether_an_unjudged_result_may_be_nonfinite(tmp_path, value, true, passed):
    reference = true and {"output": changed(X, (0, 0), true)}
    both = with_unjudged(tmp_path, None, {"output": changed(X, (0, 0), value)}, reference)
    assert released(tmp_path, *both)[0].passed is passed


def test_an_unjudged_mutation_or_variation_is_shown(tmp_path):
    after = {"output": tensor(X, repeats=[X + 1]), "mutated.x": X}
    result, _ = released(tmp_path, *with_unjudged(tmp_path, None, after))
    assert evidence(result, "mutation").endswith("op/n=2/mine/mutated.x is a changed input")
    assert evidence(result, "determinism").endswith("op/n=2/mine/output differs from run to run")


@pytest.mark.parametrize(
    ("name", "passed"),
    [("NVIDIA H200 NVL", True), ("NVIDIA GH200", False), ("NVIDIA A100 and NVIDIA H200", False)],
)
def test_an_upgrade_of_the_device_is_named_by_words(tmp_path, name, passed):
    environment = {**ENVIRONMENT, "device": {"type": "cuda", "name": name}}
    text = "[release]\nupgrade = { device = 'H100 -> H200' }"
    assert released(tmp_path, *sides(tmp_path, environment=environment), text)[0].passed is passed


def test_a_waiver_that_stops_short_of_the_tensor_says_so(tmp_path):
    result, _ = released(tmp_path, *sides(tmp_path, twice(GOOD | {"output": X + 1})), waiver(match="*/eager"))
    assert result.status == 1
    assert result.warnings[-1].endswith("so try '*/eager/*'")


def test_axes_in_another_order_are_the_same_case(tmp_path):
    old = write(tmp_path / "old", case({"triton": twice(GOOD)}, key="a=1,b=2"))
    new = write(tmp_path / "new", case({"triton": twice(GOOD)}, key="b=2,a=1"), environment=UPGRADED)
    assert released(tmp_path, old, new)[1] == {}


def test_a_digest_follows_the_content_and_not_the_place(tmp_path):
    old, new = sides(tmp_path)
    digests = released(tmp_path, old, new)[0].checklist.digests
    moved = shutil.copytree(new, tmp_path / "moved")
    (moved / "manifest.json").write_bytes((new / "manifest.json").read_bytes().replace(b"\n", b"\r\n"))
    assert released(tmp_path, old, moved)[0].checklist.digests == digests
    edit_manifest(moved, cases=open_snapshot(new).manifest.cases[::-1])
    assert released(tmp_path, old, moved)[0].checklist.digests["new"] not in digests.values()


def test_the_command_puts_the_checklist_in_every_report(tmp_path):
    old, new = sides(
        tmp_path, twice(GOOD | {"output": X + 1, "grad.x": X}), old=twice(GOOD | {"output.1": X * np.nan})
    )
    policy(tmp_path, POLICY)
    flags = [word for name in ("json", "markdown", "junit", "html") for word in (f"--{name}", f"r.{name}")]
    said = command("release", old.name, new.name, *flags, cwd=tmp_path, status=1).stdout
    checklist = json.loads((tmp_path / "r.json").read_text())["checklist"]
    assert said.splitlines()[-1].startswith("FAILED  15 of 16 items ticked (open: Values)")
    for text in (said, (tmp_path / "r.markdown").read_text(), (tmp_path / "r.html").read_text()):
        wanted = [*(item["title"] for item in checklist["items"]), *checklist["digests"].values()]
        wanted += ["numdiff explain old new op/n=2/eager/output", "all NaN on both sides", "waiver 1"]
        assert [each for each in wanted if each not in text] == []
    cases = (tmp_path / "r.junit").read_text()
    assert 'within tolerance" time="0">\n   <failure type="failed" message="New differs from old by' in cases


@pytest.mark.parametrize(
    ("wanted", "state"),
    [("3.6 -> 3.7", "ticked"), ("3.7", "ticked"), ("3.5 -> 3.7", "failed"), ("*", "failed")],
)
def test_an_upgrade_that_was_accepted_into_old_counts_if_the_policy_names_it(tmp_path, wanted, state):
    upgraded = {**ENVIRONMENT, "triton": {"version": "3.7.1"}}
    old = write(tmp_path / "old", case({"triton": twice({"output": X})}))
    checked, candidate = (
        write(tmp_path / name, case({"triton": twice({"output": -X})}), environment=upgraded)
        for name in ("checked", "candidate")
    )
    accept(open_snapshot(old), open_snapshot(checked), only=(), reason=None, remove=False, dry_run=False)
    rules = policy(tmp_path, f'[release]\nupgrade = {{ triton = "{wanted}" }}')
    result = numdiff.release(old, candidate, policy=rules)
    assert {item.key: item.state for item in result.checklist.items}["upgrade"] == state
    assert result.passed == (state == "ticked")


def test_two_recordings_pass_a_release_only_on_the_same_inputs(tmp_path):
    import torch

    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.ones(2, 4)
    for name, given in (("old", x), ("same", x), ("other", -x)):
        model.zero_grad()
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        with numdiff.record(model, tmp_path / name, optimizer=optimizer):
            model(given).sum().backward()
            optimizer.step()
    same = numdiff.release(tmp_path / "old", tmp_path / "same")
    assert same.passed and evidence(same, "inputs") == "the model had the same inputs in 1 call"
    other = numdiff.release(tmp_path / "old", tmp_path / "other")
    assert "inputs" in [item.key for item in other.checklist.open_items]


def layouts(result):
    """Return the terminal report and the Markdown report, both in lower case."""
    return numdiff.render(result).lower(), markdown.render(result).lower()


def test_open_items_come_first_and_the_sign_off_last_before_the_appendix(tmp_path):
    result, _ = released(tmp_path, *sides(tmp_path, twice(GOOD | {"output": X * 2})))
    for text in layouts(result):
        parts = [
            "open items",
            "scale factor of 2",
            "next: fix what changed the values",
            "instead of a fix",
            "other items",
            "not covered",
            "sign-off",
        ]
        body = text[text.index("\n### " if text.startswith("#") else "\n\n") :]
        places = [body.index(each) for each in (*parts, "not ready to release", "appendix")]
        assert places == sorted(places)
    target = re.search(r"\[Evidence\]\(#(.*?)\)", markdown.render(result))[1]
    assert f'<a name="{target}"></a>Evidence: Values\n\n- `op/n=2/eager/output' in markdown.render(result)


def test_no_advice_is_given_twice(tmp_path):
    old, new, rules = every_verdict(tmp_path)
    files = (write_plain(tmp_path / f"{n}.safetensors", x=X + n) for n in (0, 1))
    captures, plain = numdiff.release(old, new, policy=rules), numdiff.release(*files, policy=[])
    for text in layouts(captures):
        assert len(set(re.findall("next: (.*)", text))) == len(captures.checklist.open_items) == 9
        assert text.count("'numdiff accept'") == text.count("add a waiver") == 1
    for text in layouts(plain):
        assert text.count("to judge only the values") == 1 and "numdiff accept" not in text
        assert text.count("next: the same as for snapshot integrity.") == 4


def test_an_open_item_sums_up_like_failures_and_counts_the_rest(tmp_path):
    kernels = {"a": 9, "b": 7, "c": 5, "d": 3, "e": 2}
    old, new = (
        write(
            tmp_path / side,
            *(
                case(
                    {"triton": twice({f"output.{n}": X * (factor if off else 1) for n in range(4)})},
                    kernel=name,
                )
                for name, factor in kernels.items()
            ),
        )
        for side, off in (("old", False), ("new", True))
    )
    text = numdiff.render(released(tmp_path, old, new, "[[rule]]\nmatch = 'e/*'\natol = 0.1")[0]).partition(
        "other items"
    )[0]
    assert re.findall(r"(\w)/n=1/triton/output.0 \(and 3 more like it", text) == ["a", "b", "c"]
    assert "in 20 results." in text and "... and 8 more" in text


def test_a_waiver_and_its_owner_are_in_every_report_of_a_pass(tmp_path):
    both = sides(tmp_path, twice(GOOD | {"output": X + np.float32(0.5)}), environment=ENVIRONMENT)
    result, _ = released(tmp_path, *both, waiver("max_abs_error = 1\nowner = 'Compilers'"))
    assert "ticked, with 1 waiver" in numdiff.render(result).splitlines()[-1]
    assert markdown.render(result).startswith("## numdiff release: PASSED with 1 waiver\n")
    for text in layouts(result):
        assert "waives 1 failure. owner: compilers. reason: known." in text.partition("sign-off")[2]
    assert "Owner: Compilers" in junit.render(result)
    assert json.loads(json_report.render(result))["waivers"][0]["owner"] == "Compilers"


@pytest.mark.parametrize("owner", ["' '", "7", "['a']"])
def test_an_owner_must_be_text(tmp_path, owner):
    with pytest.raises(numdiff.NumdiffError, match="owner must be text"):
        released(tmp_path, *sides(tmp_path), waiver(f"max_abs_error = 1\nowner = {owner}"))


@pytest.mark.parametrize(
    ("changes", "text", "said"),
    [
        ({}, "", "Only what was not"),
        ({}, "[release]\nkernels = ['attention']", "Required coverage: no captured kernel matches"),
        ({"new": twice(GOOD, interpreted=True)}, "", "Triton kernels as compiled for a GPU"),
        ({"old": twice(GOOD | {"output.1": 1}), "new": twice(GOOD | {"output.1": 2})}, "", "Only what"),
        ({"second": crashed()}, "", "the values of op/n=2/eager"),
        ({"second": run(GOOD)}, "", "Determinism, for which there is no evidence"),
    ],
)
def test_not_covered_says_nothing_only_when_that_is_true(tmp_path, changes, text, said):
    result, _ = released(tmp_path, *sides(tmp_path, **changes), text)
    assert f"not covered\n  {said}" in numdiff.render(result)


def test_calls_and_backward_passes_that_a_run_left_out_are_not_covered(tmp_path):
    old, new = sides(tmp_path)
    cases = json.loads((old / "manifest.json").read_text())["cases"]
    cases[0]["call"] = {"no_backward": "it has no derivative"}
    edit_manifest(old, cases=cases, request={"left_out": ["random operators: 5 calls of aten.normal_"]})
    assert (
        "not covered\n  calls that 'numdiff run' left out: backward passes that raised an exception: of op\n"
        "  calls that 'numdiff run' left out: random operators"
    ) in numdiff.render(released(tmp_path, old, new)[0])


def test_an_allowed_change_of_dtype_is_stated(tmp_path):
    old, new = sides(tmp_path, twice(GOOD | {"output": X.astype(np.float64)}))
    result = numdiff.release(old, new, policy=policy(tmp_path, POLICY), allow_dtype_change=True)
    assert result.passed and evidence(result, "types") == "the dtype changed in 1 result, which was allowed"
    assert "exceptions  judged with --allow-dtype-change" in numdiff.render(result)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"second": twice(GOOD | {"output": changed(X, (0, 1), np.nan)})}, "in old and nan in new"),
        ({"inputs": {"x": X}}, "numdiff capture kernels.py --inputs-from"),
    ],
)
def test_an_open_item_says_enough_to_act_on(tmp_path, changes, said):
    for text in layouts(released(tmp_path, *sides(tmp_path, **changes))[0]):
        assert said in text.partition("other items")[0]
