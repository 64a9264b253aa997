"""What the pytest fixture does: values held to baselines, each a small snapshot of its own."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from numdiff.api.tensors import complaint, in_memory, own_policy
from numdiff.errors import NumdiffError
from numdiff.judge.policy.rules import Policy
from numdiff.rule import Rule
from numdiff.snapshot.ids import FileNames
from numdiff.snapshot.integrity import add_digests, first_fault
from numdiff.snapshot.manifest import MANIFEST, entries_of
from numdiff.snapshot.reader import Snapshot, read_snapshot
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.storage.safetensors_io import write_tensors
from numdiff.snapshot.writing.local import new_manifest
from numdiff.snapshot.writing.writer import open_writer

_FILE = "value.safetensors"
_PLAIN = re.compile(r"[a-z0-9][a-z0-9_.,=+\[\]-]{0,79}")
_BITWISE = Policy(flags=Rule(exact=True), strictness="strict")


def folder_name(text: str) -> str:
    """Distinct for distinct texts, also where case is ignored, with no knowledge of the other texts."""
    if _PLAIN.fullmatch(text) and FileNames()[text] == text:
        return text
    readable = re.sub(r"[^A-Za-z0-9_,=+\[\]-]+", "_", text)[:60]
    return f"{readable}~{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:10]}"


class Baselines:
    """One test's baselines. No two tests share a file, so workers need not know of each other."""

    def __init__(self, folder: Path, *, update: bool, written: Callable[[Path], None]) -> None:
        self._folder, self._update, self._written = folder, update, written
        self._names: set[str] = set()

    def check(
        self,
        name: str,
        value: Any,
        reference: Any = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        exact: bool = False,
        rule: Rule | None = None,
        strict: bool | None = None,
        allow_inconclusive: bool = False,
    ) -> None:
        """Fail the test unless ``value`` passes against its baseline. The other arguments are ``assert_close``'s.

        >>> def test_softmax(numdiff):
        ...     numdiff.check("output", fused_softmax(x))
        """
        __tracebackhide__ = True
        path = self._path(name)
        policy = own_policy(
            rule, rtol=rtol, atol=atol, exact=exact, strict=strict, allow_inconclusive=allow_inconclusive
        )
        new = in_memory(value, _FILE)
        if self._update:
            fault = complaint(new, new, policy)
            if fault is None:
                self._write(path, new)
        elif not (path / MANIFEST).exists():
            fault = "there is none. Write it with pytest --numdiff-update, and commit it"
        else:
            true = None if reference is None else in_memory(reference, "reference")
            fault = complaint(_whole(path), new, policy, reference=true)
            fault = fault and f"{fault}\nIf the change is right, run pytest --numdiff-update"
        if fault:
            raise AssertionError(
                f"{name!r} {'cannot be' if self._update else 'fails'} its baseline, {path}:\n{fault}"
            )

    def _path(self, name: str) -> Path:
        if not isinstance(name, str) or not name:
            raise NumdiffError(
                f"check takes a name and then the value, but began with a {type(name).__name__}"
            )
        if name in self._names:
            raise NumdiffError(f"this test checks {name!r} twice: give each value a name of its own")
        self._names.add(name)
        return self._folder / folder_name(name)

    def _write(self, path: Path, new: Snapshot) -> None:
        """An equal baseline is left alone, so that version control sees no change."""
        if _holds(path, new):
            return
        case = add_digests(new.manifest.cases[0], new.store)
        manifest = new_manifest(kind="value", planned=1)
        with open_writer(path, force=True) as writer:
            writer.begin(manifest, [])
            write_tensors(
                writer.root / _FILE, {entry.key: new.store.array(entry) for entry in entries_of(case)}
            )
            writer.finish(replace(manifest, cases=[case]))
        self._written(path)


def _whole(path: Path) -> Snapshot:
    baseline = read_snapshot(LocalFolder(str(path)), str(path))
    if baseline.incomplete:
        raise NumdiffError(f"the baseline {path} was cut short: write it again with pytest --numdiff-update")
    return baseline


def _holds(path: Path, new: Snapshot) -> bool:
    try:
        old = _whole(path)
    except NumdiffError:
        return False
    return first_fault(old, old.manifest.cases) is None and complaint(old, new, _BITWISE) is None
