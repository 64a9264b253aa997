"""The rules that docs/architecture.md states about the package's structure."""

import ast
import re
from collections import defaultdict

from command import ROOT

PACKAGE = ROOT / "numdiff"
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")
}


def test_every_file_that_the_page_names_exists():
    named = set(re.findall(r"`([\w/]+(?:\.py|\.json|/))`", (ROOT / "docs/architecture.md").read_text()))
    assert len(named) > 30
    assert {name for name in named if not (PACKAGE / name).exists() and not (ROOT / name).exists()} == set()


def test_no_two_modules_define_a_type_of_one_name():
    homes = defaultdict(list)
    for path, tree in SOURCES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_only_the_compat_package_uses_private_names_of_other_libraries():
    own = {"_replace", "_make", "_fields", "_exit"}  # Those of named tuples and of ``os`` are public.
    own.add("_current_frames")  # Python documents this function of ``sys``.
    for tree in SOURCES.values():
        own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        own |= {
            node.attr
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        }
    used = {
        (path, node.attr)
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"_[a-zA-Z]\w*", node.attr)
        and node.attr not in own
        if not path.startswith("compat/") and getattr(node.value, "id", None) != "self"
    }
    # These two are operators under test.
    assert used == {("kernels/torch_ops.py", "_int_mm"), ("kernels/float8_linear.py", "_scaled_mm")}
