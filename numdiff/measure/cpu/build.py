# mypy: ignore-errors
"""From Python functions to one LLVM module that is not yet optimised.

Numba optimises each function together with all that it calls, and makes machine code of it, so a leaf is compiled
again at every level above it. Only the whole kernel is ever run. So here Numba stops at each function's IR.
"""

import llvmlite.binding as llvm
import numba
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

# Without the runtime and without exceptions, the machine code needs nothing of Numba's: see ``kernel_cache``.
_OPTIONS = {
    "error_model": "numpy",
    "fastmath": {"contract"},
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


class _Draft(JITCodeLibrary):
    """A function's IR, and the libraries of those that it calls."""

    def __init__(self, codegen):
        super().__init__(codegen, "draft")
        self.texts, self.callees = [], []

    def add_ir_module(self, module):
        self.texts.append(str(module))

    def add_linking_library(self, library):
        self.callees.append(library)

    def finalize(self):
        pass


class _Drafting(Compiler):
    def __init__(self, typing, target, _, *rest):
        super().__init__(typing, target, _Draft(target.codegen()), *rest)
        self.state.flags.no_compile = True

    def compile_extra(self, function):
        # Callers find a function by its entry point, which must be a built-in of its own but is never called.
        result = super().compile_extra(function)._replace(entry_point=[].append)
        result.target_context.insert_user_function(result.entry_point, result.fndesc, [result.library])
        return result


def linked(function, signature):
    """The name of a ``kernel`` for these argument types, and a module that defines it and all that it calls."""
    function.compile(signature)
    result, module = function.overloads[signature], llvm.parse_assembly("")
    libraries = [result.library]
    for library in libraries:
        drafted = isinstance(library, _Draft)
        for text in library.texts if drafted else [library.get_llvm_str()]:
            module.link_in(_shareable(llvm.parse_assembly(text), drafted))
        libraries += [
            each for each in dict.fromkeys(library.callees if drafted else ()) if each not in libraries
        ]
    return result.fndesc.mangled_name, module


def _shareable(module, drafted):
    """A library that Numba finished holds copies of its callees, which another may hold too."""
    for function in () if drafted else module.functions:
        if not function.is_declaration:
            function.linkage = "weak_odr"
    return module


def _pipeline():
    """``_Drafting`` leans on Numba's insides. With a version that it does not fit, compiling only takes longer."""
    try:
        jit = numba.njit(**_OPTIONS, pipeline_class=_Drafting)
        inner = jit(lambda value: value)
        linked(jit(lambda value: inner(value)), (types.int64,))[1].verify()
    except Exception:
        return Compiler
    return _Drafting


_PIPELINE = _pipeline()
kernel = numba.njit(**_OPTIONS, pipeline_class=_PIPELINE)
in_registers = numba.njit(**_OPTIONS, pipeline_class=_PIPELINE, forceinline=True)
