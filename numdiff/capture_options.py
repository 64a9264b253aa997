"""The options that decide what a capture holds. Each one is declared here, and nowhere else.

The command line, ``--inputs-from``, ``--resume``, ``check``, ``accept`` and ``merge`` all read these declarations.
``--resume`` and ``merge`` require every option to be the same. The others go by the option's scope:

- ``sweep`` options decide which cases there are. A replay inherits them, and ``check`` takes the baseline's.
- ``passes`` options decide what runs in each case. ``check`` takes them from what each case of the baseline holds.
- ``run`` options decide how each pass is run and stored. ``check`` takes the baseline's.
- ``local`` options are never taken from a snapshot, which may come from anyone.
- ``internal`` options have no flag of their own, and numdiff fills them in.

A replay takes ``passes`` and ``run`` options from its own flags, so each replay command that numdiff suggests has them.
"""

# ruff: noqa: RUF009 (``_option`` returns a dataclass field)

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

Scope = Literal["sweep", "passes", "run", "local", "internal"]


@dataclass(frozen=True)
class OptionInfo:
    """How an option is spelt and passed on."""

    scope: Scope
    flag: str  # As on the command line. A switch with two spellings gives both: "--poison/--no-poison".
    help: str | None = None  # Without one, the command line parses the option by hand or does not offer it.
    minimum: int | None = None


def _option(
    default: Any, scope: Scope, flag: str, help: str | None = None, minimum: int | None = None
) -> Any:
    metadata = {"option": OptionInfo(scope, flag, help, minimum)}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class CaptureOptions:
    """What a capture was asked to do. A manifest stores it as ``request``, so a field's name is part of the format."""

    # Built-in kernels, files and modules. An empty list means the quick set.
    targets: list[str] = _option(list, "local", "the kernels named")
    backends: list[str] = _option(list, "passes", "--backend")
    axes: dict[str, list[str]] = _option(dict, "sweep", "--set")  # For each axis, the texts that were typed.
    inherited_axes: dict[str, list[str]] = _option(dict, "sweep", "--set")  # Those of the replayed capture.
    size: Literal["quick", "full"] = _option(
        "quick", "sweep", "--size", "The preset of cases. Default: quick."
    )
    num_inputs: int | None = _option(None, "sweep", "--num-inputs", "Take each kernel's first N cases.", 1)
    layouts: bool = _option(
        False, "sweep", "--layouts", "Also run each case on transposed, sliced and misaligned tensors."
    )
    thorough: bool = _option(
        False, "sweep", "--thorough", "Also run each case on the values, layouts and sizes that expose bugs."
    )
    configs: bool = _option(
        False, "passes", "--configs", "Also run each configuration of an autotuned Triton kernel alone."
    )
    mode: Literal["fwd", "bwd", "both"] = _option("both", "passes", "--mode", "Which passes to store.")
    repeat: int = _option(2, "run", "--repeat", "Runs of each case, the cold one included.", 1)
    broadcast: bool = _option(
        True, "passes", "--broadcast/--no-broadcast", "Also run backward as output.sum() would."
    )
    reference: bool = _option(True, "run", "--reference/--no-reference", "Store a float64 reference.")
    noise: bool = _option(
        True, "run", "--noise/--no-noise", "Measure the rounding noise beside the reference, to judge by it."
    )
    poison: bool = _option(
        True, "run", "--poison/--no-poison", "Fill torch.empty with NaN while a kernel runs."
    )
    code: bool = _option(
        True,
        "run",
        "--code/--no-code",
        "Store the kernels' source and generated code; --no-code keeps only digests.",
    )
    trace: bool = _option(
        False, "local", "--trace", "Also write a Chrome trace of each case, with each kernel's source."
    )
    tf32: bool | None = _option(
        None, "local", "--tf32/--no-tf32", "Switch TF32 on or off in cuBLAS and cuDNN. Default: leave it."
    )
    inputs_from: str | None = _option(None, "internal", "--inputs-from")  # The id of the replayed snapshot.
    # The cases are a program's calls, and ``targets`` name the functions and modules that they need.
    collected: bool = _option(False, "internal", "whether the cases are a program's calls")
    left_out: list[str] = _option(list, "internal", "the calls that were left out")  # As sentences.
    # The format fixes the names of the last two.
    # For ``check``: the only cases to run, each with its options of the scope "passes", by ``case_slot``.
    held: dict[str, "CaptureOptions"] = _option(dict, "internal", "the baseline's cases")
    # For ``check``: each set of options of the scope "sweep" that chose some of those cases.
    choices: list["CaptureOptions"] = _option(list, "internal", "the baseline's sweeps")


# A field that was not declared with ``_option`` stops the import here.
OPTIONS: dict[str, OptionInfo] = {each.name: each.metadata["option"] for each in fields(CaptureOptions)}


def values_in(options: CaptureOptions, *scopes: Scope) -> dict[str, Any]:
    """Return the values of the options in these scopes, by name."""
    return {name: getattr(options, name) for name, info in OPTIONS.items() if info.scope in scopes}


def sweep_of(options: CaptureOptions) -> CaptureOptions:
    """Return only the options that chose the cases, with inherited axes and its own axes joined."""
    joined = replace(options, axes=options.inherited_axes | options.axes, inherited_axes={})
    return CaptureOptions(**values_in(joined, "sweep"))


def option_label(name: str) -> str:
    """Return what a message calls an option, which may be one that only a later release knows."""
    return OPTIONS[name].flag.partition("/")[0] if name in OPTIONS else f"--{name.replace('_', '-')}"


def replay_flags(options: CaptureOptions) -> list[str]:
    """Return the flags that a replay needs to run as this capture did. It takes the sweep from the snapshot."""
    words, defaults = [], CaptureOptions()
    for name, value in values_in(options, "passes", "run").items():
        spellings = OPTIONS[name].flag.split("/")
        if value == getattr(defaults, name):
            continue
        if isinstance(value, bool):
            words.append(spellings[0 if value else -1])
        else:
            words += [
                word
                for each in (value if isinstance(value, list) else [value])
                for word in (spellings[0], str(each))
            ]
    return words
