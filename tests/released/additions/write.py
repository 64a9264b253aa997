"""Writes snapshots that use the additions to format 1. Each is written once: later code must read it as it is.

Each folder has a correct side, ``old``, and a faulty one, ``new``.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

KERNELS = """
import os, numdiff
softmax = numdiff.Kernel(
    "softmax",
    inputs=lambda rng: {"x": rng.normal((2, 8)).requires_grad_()},
    backends={
        "eager": lambda x: x.softmax(-1),
        "mine": lambda x: x.exp() / x.exp().sum(-1, True) if os.environ["SIDE"] == "new" else x.softmax(-1),
    },
)
"""
HISTORY = """
import os, torch, numdiff
held = torch.zeros(16)
def padded(x):
    workspace = held if os.environ["SIDE"] == "new" else torch.zeros(16)
    workspace[: len(x)] = x
    return workspace.sum()
total = numdiff.Kernel(
    "total", inputs=lambda rng: {"x": rng.normal(8)}, backends={"eager": lambda x: x.sum(), "mine": padded}
)
"""
TRANSPOSE = """
import torch, library
weight = torch.linspace(-1, 2, 128 * 128).view(128, 128)
library.scale(torch.ones(1, 128) @ weight @ weight.T, 3.0)
"""
LIBRARY = """
import os
def scale(x, factor):
    return x * factor * (1.5 if os.environ["SIDE"] == "new" else 1)
"""
PROGRAM = """
import torch, library
library.scale(torch.linspace(-1, 1, 16), 3.0).softmax(-1)
"""
MODEL = """
import os, sys, torch, numdiff
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
if os.environ["SIDE"] == "new":
    model[1].forward = torch.sigmoid
with numdiff.record(model, sys.argv[1], optimizer=optimizer):
    model(torch.linspace(-1, 1, 8).view(2, 4)).sum().backward()
    optimizer.step()
"""
COMMANDS = [
    "-m numdiff capture kernels.py --thorough --set variation=large,transposed -o {root}/variations/old",
    "-m numdiff capture kernels.py --inputs-from {root}/variations/old -o {root}/variations/new",
    "-m numdiff run --function library:scale --ops *softmax -o {root}/calls/old -- program.py",
    "-m numdiff capture --function library:scale --inputs-from {root}/calls/old -o {root}/calls/new",
    "model.py {root}/steps/old",
    "model.py {root}/steps/new",
    "-m numdiff capture history.py --thorough --set variation=after_other_shapes,before_another_call"
    " -o {root}/history/old",
    "-m numdiff capture history.py --inputs-from {root}/history/old -o {root}/history/new",
    "-m numdiff run --function library:scale --ops mm -o {root}/transposes/old -- transpose.py",
    "-m numdiff capture --function library:scale --inputs-from {root}/transposes/old -o {root}/transposes/new",
]

if __name__ == "__main__":
    root = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {
            "kernels": KERNELS,
            "library": LIBRARY,
            "program": PROGRAM,
            "model": MODEL,
            "history": HISTORY,
            "transpose": TRANSPOSE,
        }.items():
            Path(folder, f"{name}.py").write_text(text)
        for line, side in zip(COMMANDS, ["old", "new"] * 5, strict=True):
            words = [word.format(root=root) for word in line.split()]
            if not any(
                word.startswith(str(root)) and word.endswith(side) and Path(word).exists() for word in words
            ):
                subprocess.run(
                    [sys.executable, *words], cwd=folder, env=os.environ | {"SIDE": side}, check=True
                )
    for file in root.rglob("manifest.json"):  # Only --resume reads the writer's own paths.
        manifest = {name: each for name, each in json.loads(file.read_text()).items() if name != "sources"}
        file.write_text(json.dumps(manifest, indent=1))
