"""Removing from generated code whatever changes from one process, folder or device index to the next."""

import re

_PTX = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in (
        (r"[ \t]*//.*", ""),
        (r"^\s*\.section\s+\.debug_\w+\s*\{[^}]*\}", ""),
        (r"^[ \t]*(\.loc|\.file)\s.*|^\$L__(tmp|func_begin|func_end)\d+:", ""),
        (r"\b(assertFile_\d+)\[\d+\] = \{[^}]*\}", r"\1[]"),  # A path, as bytes.
        (r"\n\s*\n", "\n"),
    )
]
_AMDGCN = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in (
        (r"^[ \t]*\.section\s+\.debug_.*\n(?:(?![ \t]*\.(?:section|text|amdgpu_metadata)\b).*\n)*", ""),
        (r"[ \t]*;.*", ""),
        (r"^[ \t]*(\.loc|\.file)\s.*|^\.L(tmp|func_begin)\d+:", ""),
        (r"\n\s*\n", "\n"),
    )
]
_INDUCTOR = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in (
        (r"^def (get_args|benchmark_compiled_module)\([\s\S]*", ""),
        # Of the comments, only the operators stay: the rest hold paths, counters and the user's variable names.
        (r"^([ \t]*)# .*Original ATen: (\[.*\])$", r"\1#: \2"),
        (r"^[ \t]*#( .*)?\n", ""),
        (r"^(\w+ = None)  # .*", r"\1"),  # A constant, with its address.
        (r"""(["'])/[^"'\n]*/[a-z0-9]{40,}(\.\w+)\1""", r"\1cached\2\1"),
        (r"""(["'])/[^"'\n]*/([^/"'\n]+\.\w+)\1""", r"\1\2\1"),
        (r"'backend_hash': '\w*', ", ""),  # Of Triton's own files.
        (r"(type='(?:cuda|hip|xpu)', index=|_DeviceGuard\(|set_device\(|get_raw_stream\()\d+", r"\g<1>0"),
        (r"\b((?:raw_)?stream|cuda:|xpu:)\d+\b", r"\g<1>0"),
        (r"\n{4,}", "\n\n\n"),
    )
]
_DEFINITION = re.compile(
    r"^(\w+) = async_compile\.(\w+)\((?:'(\w+)', )?[^\n]*?'''\n?(.*?)'''", re.MULTILINE | re.DOTALL
)


def canonical_ptx(text: str) -> str:
    """Return PTX without its comments, paths and debug sections."""
    return _applied(_PTX, text)


def canonical_amdgcn(text: str) -> str:
    """Return the assembly for an AMD GPU without its comments, paths and debug sections."""
    return _applied(_AMDGCN, text)


def canonical_inductor(text: str) -> str:
    """Return a module that Inductor generated without its paths, counters and device indices."""
    return _applied(_INDUCTOR, text)


def _applied(rules: list[tuple[re.Pattern[str], str]], text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text.strip() + "\n"


def inductor_kernels(text: str) -> dict[str, str]:
    """Return the source of each kernel in a generated module, by name. A user's Triton kernel has two names there."""
    return {
        name: source
        for variable, _, own, source in _DEFINITION.findall(text)
        for name in (variable, own)
        if name
    }
