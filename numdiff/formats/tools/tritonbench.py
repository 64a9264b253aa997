"""A folder from tritonbench's ``--export``."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

from numdiff.formats.contents import ArrayStore, claim, dotted
from numdiff.formats.registry import read_contents, stem
from numdiff.snapshot.ids import GRAD, OUTPUT
from numdiff.snapshot.manifest import Case, Run
from numdiff.snapshot.storage.folder import Folder

# A backend is named after its method, so it has no hyphen; ``x_val`` may have any.
_NAME = re.compile(
    r"(?P<case>(?:.*/)?x_[^/]*?)-(?:input|(?P<backend>\w+)-(?P<role>fwd-output|bwd-grad))\.(?:pkl|pt)",
    re.DOTALL,
)


def is_export(path: str) -> bool:
    return _NAME.fullmatch(path) is not None


def read_exports(folder: Folder, kinds: Mapping[str, str], store: ArrayStore) -> Iterator[tuple[Case, str]]:
    """Each case with one of its files. ``x_val`` is no case key, since the order of its numbers matters."""
    cases: dict[str, tuple[Case, str]] = {}
    owners: dict[str, str] = {}
    for path in sorted(kinds, key=lambda path: "-bwd-grad." in path):
        parts = _NAME.fullmatch(path)
        assert parts
        claim(owners, stem(path), path, folder)
        case, _ = cases.setdefault(parts["case"], (Case(parts["case"], ""), path))
        contents = read_contents(folder, path, kinds[path])
        if parts["backend"] is None:
            store.add(case.inputs, path, contents, lambda name: name or "0")
        else:
            run = case.backends.setdefault(parts["backend"], Run())
            store.add(run, path, contents, partial(dotted, GRAD if parts["role"] == "bwd-grad" else OUTPUT))
    return (cases[name] for name in sorted(cases))
