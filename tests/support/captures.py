"""Capture kernels that a test wrote, and read the result with plain json and safetensors."""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path

from command import numdiff

PRELUDE = """
import os, sys, time
import torch
import numdiff
from numdiff import Kernel

def vector(rng):
    return {"x": rng.normal(8).requires_grad_()}
"""


def write_kernels(folder, source, name="kernels.py"):
    path = Path(folder) / name
    path.write_text(PRELUDE + textwrap.dedent(source))
    return path


@dataclass
class Captured:
    path: Path
    said: str = ""

    @property
    def manifest(self):
        return json.loads((self.path / "manifest.json").read_text())

    def cases(self, kernel):
        return [case for case in self.manifest["cases"] if case["kernel"] == kernel]

    def run(self, kernel, name="eager", case=0):
        found = self.cases(kernel)[case]
        return found[name] if name in ("inputs", "reference") else found["backends"][name]

    def load(self, entry):
        from safetensors import safe_open

        with safe_open(self.path / entry["file"], "pt") as file:
            return file.get_tensor(entry["key"])

    def tensors(self, kernel, name="eager", case=0):
        return {
            key: self.load(entry) for key, entry in self.run(kernel, name, case).get("tensors", {}).items()
        }


def capture(kernels, output, *options, status=0, device="cpu", **more):
    result = numdiff("capture", kernels, "-o", output, "--device", device, *options, status=status, **more)
    return Captured(Path(output), result.stdout + result.stderr)


def digests(captured):
    """Every stored tensor's digest, by file and key."""
    runs = [
        run
        for case in captured.manifest["cases"]
        for run in (case.get("inputs", {}), case.get("reference", {}), *case.get("backends", {}).values())
    ]
    return {
        (entry["file"], entry["key"]): entry["digest"]
        for run in runs
        for whole in run.get("tensors", {}).values()
        for entry in (whole, *whole.get("parts", {}).values())
    }
