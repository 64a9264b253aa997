import pytest
from snapshots import case, normal, write

import numdiff

X = normal(8, 16)


@pytest.mark.parametrize("command", ["compare", "verify"])
@pytest.mark.parametrize("source", ["kernel", "file"])
def test_a_rule_for_one_command_leaves_the_other_strict(tmp_path, command, source):
    policy = tmp_path / "numdiff.toml"
    policy.write_text(f'[[rule]]\nmin_sqnr = 20\ncommand = "{command.title()}"\n' * (source == "file"))
    rules = [{"min_sqnr": 20, "command": command}] * (source == "kernel")
    old, new = (
        write(
            tmp_path / name,
            case(
                {"eager": {"output": X}, "triton": {"output": values}}, reference={"output": X.astype(float)}
            ),
            rules=rules,
        )
        for name, values in (("old", X), ("new", X * 1.01))
    )
    results = {
        "compare": numdiff.compare(old, new, policy=policy),
        "verify": numdiff.verify(new, policy=policy),
    }
    assert {name for name, result in results.items() if result.passed} == {command}
    assert not any(result.warnings for result in results.values())
