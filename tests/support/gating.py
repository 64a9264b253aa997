"""Policy files and snapshots for tests of the gate."""

from dataclasses import replace
from datetime import date, timedelta

import numpy as np
from snapshots import ENVIRONMENT, case, changed, crashed, normal, nudged, run, tensor, write

from numdiff.formats.opening import open_snapshot
from numdiff.snapshot.writing.local import write_manifest

X = normal(16, 32)
TRUE = X.astype(np.float64) * (1 + 2e-8)
LATER, EARLIER = (date.today() + timedelta(days) for days in (30, -30))


def policy(folder, text):
    path = folder / "numdiff.toml"
    path.write_text(text)
    return path


def waiver(terms="max_abs_error = 1", *, match="op/*", expires=LATER):
    return f'[[waiver]]\nmatch = "{match}"\nreason = "known"\nexpires = {expires}\n{terms}\n'


def twice(leaves, **fields):
    return run(leaves, **{"runs": 2, **fields})


def edit_manifest(root, **fields):
    write_manifest(root, replace(open_snapshot(root).manifest, **fields))


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(root)): path.read_bytes() for path in files}


def every_verdict(folder):
    """Two snapshots and a policy that give each verdict, in a kernel of that name."""
    plain = {"output": X}
    sides = {
        "identical": (plain, plain),
        "close": (plain, {"output": nudged(X)}),
        "improved": ({"output": X * np.float32(1 + 1e-4)}, plain),
        "added": (plain, {"output": X, "output.1": X}),
        "waived": (plain, {"output": X + np.float32(0.01)}),
        "corrupt": (plain, plain),
        "error": (plain, crashed()),
        "missing": ({"output": X, "grad.x": X}, {"output": X, "grad.x": None}),
        "inputs": (plain, plain),
        "shape": (plain, {"output": X[:3]}),
        "dtype": (plain, {"output": X.astype(np.float64)}),
        "nonfinite": (plain, {"output": changed(X, (1, 2), np.inf)}),
        "mutation": (plain, {"output": X, "mutated.x": X}),
        "values": (plain, {"output": changed(X, (slice(None), 31), 0)}),
        "nondeterministic": (plain, {"output": tensor(X, repeats=[X + 1])}),
        "uncovered": (crashed(), crashed()),
    }
    for number, side in enumerate(("old", "new")):
        cases = [
            case(
                {"triton": runs[number]},
                kernel=name,
                inputs={"x": X + number * (name == "inputs")},
                reference={"output": TRUE},
            )
            for name, runs in sides.items()
        ]
        write(folder / side, *cases, source="reference")
    (folder / "new/corrupt/n=1/triton-fwd.safetensors").write_bytes(b"")
    return folder / "old", folder / "new", policy(folder, waiver(match="waived") + waiver(match="idle"))


NASTY = (
    "a|b `c` ``d\\| <img src=x onerror=alert(1)> [e](f) @g **h** &amp; ]]> ```\n# i\x1b[2J\x00\u202e\ufffe"
)


def nasty(folder):
    """Two snapshots and a policy with ``NASTY`` wherever a user's text goes."""
    for side, off in (("old `|", 0), ("new <b>", 1)):
        backends = {
            "mine": {f"output.{NASTY}{number}": X + off for number in range(3)},
            "crash": crashed(message=NASTY + "\ud800") if off else {"output": X},
            "skip": run(skipped=NASTY),
            "waived": {"output": X + off},
        }
        root = write(folder / side, case(backends), environment={**ENVIRONMENT, NASTY: f"{NASTY}{off}"})
        (built,) = open_snapshot(root).manifest.cases
        renamed = {name.replace("mine", NASTY): each for name, each in built.backends.items()}
        edit_manifest(root, cases=[replace(built, kernel=NASTY, backends=renamed)])
    reason = "".join(f"\\u{ord(letter):04x}" for letter in NASTY)
    rules = policy(folder, waiver("max_abs_error = 2", match="*/waived/*").replace("known", reason))
    return folder / "old `|", folder / "new <b>", rules
