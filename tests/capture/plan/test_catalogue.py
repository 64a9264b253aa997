"""Which targets name built-in kernels."""

import pytest

from numdiff.capture.plan.catalogue import built_in_names, is_built_in


def test_all_leaves_out_the_generated_catalogues():
    assert len(built_in_names()) == 10
    assert not {"opinfo", "graphs"} & set(built_in_names())


@pytest.mark.parametrize(
    ("target", "file", "built_in"),
    [
        ("graphs", "graphs/manifest.json", True),
        ("opinfo.fmod", "opinfo/manifest.json", True),
        ("graphs", "graphs.py", False),
        ("graphs", "graphs/__init__.py", False),
        ("opinfo.mine", "opinfo/mine.py", False),
    ],
)
def test_a_users_module_keeps_its_name(tmp_path, monkeypatch, target, file, built_in):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    monkeypatch.chdir(tmp_path)
    assert is_built_in(target) == built_in
