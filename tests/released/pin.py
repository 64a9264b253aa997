"""Record what the first release offers, and what it makes of its own snapshots. Run it with commit 42a3e0e only.

    PYTHONPATH=$PWD/../first-release python tests/released/pin.py

It writes the files in ``pinned/``. Users rely on what they hold, so never write them again to make a test pass.
Only this script may look into private modules, as it runs on no later code.
"""

import inspect
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import typer

import numdiff
from numdiff.cli.app import app

HERE = Path(__file__).resolve().parent
JUDGED = (
    "compare old old",
    "compare old new",
    "compare new old",
    "compare baseline new",
    "compare interrupted interrupted",
    "compare shards/1 shards/1",
    "compare recordings/step recordings/step-replay",
    "compare recordings/step recordings/step-wrong",
    "compare recordings/penalty recordings/penalty-replay",
    "compare recordings/partial recordings/partial-replay",
    "compare baselines/checks/test_plain/result baselines/checks/test_plain/result",
    "verify old",
    "verify new",
    "verify baseline",
    "release old new",
    "release baseline baseline",
)
REPORTED = (
    "compare old new --policy policy.toml",
    "compare recordings/step recordings/step-wrong",
    "verify new",
    "release baseline new --policy policy.toml",
)
JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def verdicts(line):
    command, *places = line.split()
    result = getattr(numdiff, command)(*places)
    return {
        "status": result.status,
        "first_divergence": result.first_divergence,
        "checklist": {item.key: item.state for item in result.checklist.items} if result.checklist else {},
        "findings": {
            each.id: " ".join(filter(None, (each.verdict, each.outcome))) for each in result.findings
        },
    }


def output(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "numdiff", *arguments], capture_output=True, text=True
    ).stdout


def fields(line):
    """The JSON types at each path of the report, where ``*`` stands for every element of an array."""
    found = defaultdict(set)

    def walk(path, value):
        found[path].add(JSON_TYPES.get(type(value), "null"))
        if isinstance(value, dict):
            for key, each in value.items():
                walk(f"{path}/{key}", each)
        elif isinstance(value, list):
            for each in value:
                walk(f"{path}/*", each)

    walk("", json.loads(output(*line.split(), "--json", "-")))
    return {path[1:]: " ".join(sorted(kinds)) for path, kinds in found.items() if path}


def flags(command):
    """Each spelling of each option, and whether a value follows it."""
    options = [each for each in command.params if each.param_type_name == "option"]
    return {name: not each.is_flag for each in options for name in (*each.opts, *each.secondary_opts)}


def signature(function):
    return {
        each.name: each.kind.name + ("" if each.default is each.empty else f" = {each.default!r}")
        for each in inspect.signature(function).parameters.values()
        if not each.name.startswith("_")
    }


def signatures():
    without = ("Comparison", "Finding", "NumdiffError", "Skip")  # Private or inherited constructors.
    found = {name: signature(getattr(numdiff, name)) for name in numdiff.__all__ if name not in without}
    methods = ("normal", "uniform", "integers")
    return found | {f"Rng.{name}": signature(getattr(numdiff.Rng, name)) for name in methods}


def main():
    os.chdir(HERE / "format1")
    commands = typer.main.get_command(app).commands
    pinned = {
        "verdicts": {line: verdicts(line) for line in JUDGED},
        "fields": {line: fields(line) for line in REPORTED},
        "flags": {name: flags(command) for name, command in commands.items()},
        "signatures": signatures(),
        "checklist": {item.key: item.title for item in numdiff.release("old", "new").checklist.items},
    }
    (HERE / "pinned").mkdir(exist_ok=True)
    for name, data in pinned.items():
        (HERE / "pinned" / f"{name}.json").write_text(json.dumps(data, indent=1) + "\n")
    (HERE / "pinned/schema.json").write_text(output("--schema"))


if __name__ == "__main__":
    main()
