"""The CPU kernels as machine code, compiled by Numba once and kept in the user's cache folder.

Numba's own cache needs Numba, whose import takes as long as comparing gigabytes. The kernels use nothing of its
runtime, so their object code is stored instead, and llvmlite alone loads it.
"""

import ctypes
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from numdiff.measure.cpu.host import host_cpu
from numdiff.measure.fallback import warn_of_fallback

# Of a window's description, the settings, the record and scratch space. It releases the GIL.
CompiledKernel = Callable[..., object]

# Numba's functions first take the places for a result and an exception. The kernels have neither.
_SIGNATURE, _UNUSED = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 6), ctypes.create_string_buffer(16)
_SOURCES = ("cpu/*.py", "record_layout.py", "tiles.py", "stats.py")
_DIGEST = hashlib.sha256().digest_size
_lock = threading.Lock()
_loaded: dict[bool, tuple[CompiledKernel | None, Any]] = {}  # With the owner of its memory.


def kernel(*, careful: bool, may_compile: bool = True) -> CompiledKernel | None:
    """None if it would have to be compiled and may not be, or if Numba is missing or cannot compile here."""
    with _lock:
        if careful not in _loaded:
            try:
                stored = _stored(careful)
                if stored is None and not may_compile:
                    return None
                _loaded[careful] = _link(*(stored or _compile(careful)))
            except Exception as error:  # NumPy gives the same verdicts, though far more slowly.
                warned = any(loaded is None for loaded, _ in _loaded.values())
                _loaded[careful] = None, None
                # Numba is optional in an environment that only captures.
                if not (warned or isinstance(error, ModuleNotFoundError)):
                    warn_of_fallback("with NumPy, which is slower", "CPU", error)
        return _loaded[careful][0]


def cache_folder() -> Path:
    if chosen := os.environ.get("NUMDIFF_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "numdiff"


def _machine() -> Any:
    llvm, processor, features = host_cpu()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        cpu=processor, features=features, opt=3, codemodel="jitdefault", jit=True
    )


@cache
def _name(careful: bool) -> str:
    llvm, processor, features = host_cpu()
    key = hashlib.sha256(
        repr((llvm.llvm_version_info, llvm.get_process_triple(), processor, features)).encode()
    )
    for source in sorted(path for pattern in _SOURCES for path in Path(__file__).parents[1].glob(pattern)):
        key.update(source.read_bytes())
    return f"{'careful' if careful else 'quick'}-{key.hexdigest()[:32]}.bin"


def _stored(careful: bool) -> tuple[str, bytes] | None:
    """A file is a digest of the rest, the function's name, a newline and the object code."""
    try:
        with (cache_folder() / _name(careful)).open("rb") as file:
            owner, data = os.fstat(file.fileno()).st_uid, file.read()
    except OSError:
        return None
    foreign = hasattr(os, "getuid") and owner not in (0, os.getuid())  # It is code, and would be run.
    if foreign or hashlib.sha256(data[_DIGEST:]).digest() != data[:_DIGEST]:
        return None
    name, _, code = data[_DIGEST:].partition(b"\n")
    return name.decode(), code


def _store(careful: bool, name: str, code: bytes) -> None:
    path, data = cache_folder() / _name(careful), name.encode() + b"\n" + code
    with suppress(OSError):  # With nowhere to write, each process compiles.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(data).digest() + data)
            draft.replace(path)


def _link(name: str, code: bytes) -> tuple[CompiledKernel, Any]:
    llvm = host_cpu()[0]
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return partial(_SIGNATURE(engine.get_function_address(name)), _UNUSED, _UNUSED), engine


def _optimise(module: Any, entry: str) -> None:
    llvm, machine = host_cpu()[0], _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for function in module.functions:
        if not function.is_declaration and function.name != entry:
            function.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.loop_unrolling = True
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


def _compile(careful: bool) -> tuple[str, bytes]:
    from numdiff.measure.cpu.kernel import drafted

    name, module = drafted(careful=careful)
    _optimise(module, name)
    needed = [
        each.name for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")
    ]
    if needed:  # LLVM ends the process when it cannot find a symbol.
        raise RuntimeError(f"the kernel calls {needed}")
    code = _machine().emit_object(module)
    _store(careful, name, code)
    return name, code
