"""The machine that code is generated for, and turning functions into callable addresses."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from tinygrad_mlp.compiler.codegen import disk_cache
from tinygrad_mlp.compiler.codegen.builder import EXTERNAL, FunctionBuilder
from tinygrad_mlp.support.locks import computing, fork_waits_for, load
from tinygrad_mlp.support.threads import parallel_map

_OLDEST_LLVMLITE = (0, 50)
_MODULE_CHARACTERS = 20_000  # which take LLVM about ten times its fixed cost

_load_error: Exception | None = None
try:
    import llvmlite
    import llvmlite.binding as llvm

    fork_waits_for(llvm.ffi.lib._lock)  # which every call into LLVM takes
except Exception as error:  # it has no wheel for some platforms, and is a large library to load
    _load_error = error


class Target(NamedTuple):
    """A processor, as LLVM names it."""

    triple: str
    cpu: str
    features: str

    @property
    def vector_bytes(self) -> int:
        """The width of a vector register."""
        features = f"{self.features},"
        return 64 if "+avx512f," in features else 32 if "+avx," in features else 16

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.triple.startswith("x86") and self.vector_bytes < 64 else 32

    def machine(self, optimise: bool = True) -> llvm.TargetMachine:
        """LLVM's code generator for this processor."""
        _set_up_llvm(everywhere=self.triple != host().triple)
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, 2 if optimise else 0, jit=True)


@functools.cache
def _set_up_llvm(everywhere: bool) -> None:
    """The code generators of other processors take 10 MB, and only tests need them."""
    llvm.initialize_all_targets() if everywhere else llvm.initialize_native_target()
    llvm.initialize_all_asmprinters() if everywhere else llvm.initialize_native_asmprinter()


@functools.cache
def host() -> Target:
    """The processor that this is running on."""
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.cache
def problem() -> str | None:
    """Why this process cannot run generated code, if it cannot."""
    if isinstance(_load_error, ModuleNotFoundError):
        return "llvmlite is not installed"
    if _load_error:
        return f"llvmlite failed to load ({_load_error})"
    if tuple(map(int, re.findall(r"\d+", llvmlite.__version__))) < _OLDEST_LLVMLITE:
        return f"llvmlite {llvmlite.__version__} is older than {'{}.{}'.format(*_OLDEST_LLVMLITE)}"
    try:
        llvm.check_jit_execution()
    except OSError:
        return "this system does not allow executable memory"
    return None


def external(name: str, library: ctypes.CDLL | None = None) -> str:
    """The symbol by which generated code calls a C function, by default one of Python's.

    Its address differs from one process to the next, so it is filled in when the code is loaded.
    """
    function = getattr(library or ctypes.pythonapi, name)
    llvm.add_symbol(EXTERNAL + name, ctypes.cast(function, ctypes.c_void_p).value)
    return EXTERNAL + name


def sources(functions: Mapping[str, FunctionBuilder], target: Target) -> list[str]:
    """The functions in LLVM's assembly language, as modules for threads to share. They may call
    each other."""
    needs = {need: None for function in functions.values() for need in function.needs}
    texts = [*needs, *[function.text(name) for name, function in functions.items()]]
    definitions = sorted([text for text in texts if text.startswith("define")], key=len)
    declarations = {
        text[text.index("@") : text.index("(") + 1]: _declaration(text) for text in texts
    }
    modules = []
    while definitions:
        code = definitions.pop()
        while definitions and len(code) < _MODULE_CHARACTERS:
            code += f"\n{definitions.pop()}"
        own = set(re.findall(r"define \w+ (@[\w.]+\()", code))
        called = [text for name, text in declarations.items() if name in code and name not in own]
        modules.append("\n".join([_header(target), *called, code]))
    return modules


def _declaration(text: str) -> str:
    head = text[: text.find("\n")]
    return f"declare{head[6:-2]}" if text.startswith("define") else text


def _header(target: Target) -> str:
    attributes = f'nounwind "min-legal-vector-width"="{8 * target.vector_bytes}"'
    return f'target triple = "{target.triple}"\nattributes #0 = {{ {attributes} }}'


def parse(text: str) -> llvm.ModuleRef:
    """A module in a context of its own, so that dropping it frees everything."""
    module = llvm.parse_assembly(text, llvm.create_context())
    module.verify()
    return module


def _object_code(text: str, machine: llvm.TargetMachine) -> bytes:
    """The functions are already vectorised, so LLVM's optimising passes are skipped."""
    with parse(text) as module:
        module.data_layout = str(machine.target_data)
        # This is ``emit_object`` without llvmlite's one lock, which would let only one thread
        # compile. LLVM needs no lock, as the module, its context and the machine are not shared.
        library = llvm.ffi.lib
        with computing.lock, llvm.ffi.OutputString() as error:
            code = library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
            if not code:
                raise RuntimeError(str(error))
    try:
        start, size = library.LLVMPY_GetBufferStart(code), library.LLVMPY_GetBufferSize(code)
        return ctypes.string_at(start, size)
    finally:
        library.LLVMPY_DisposeMemoryBuffer(code)


class Library:
    """Machine code, which lives as long as this object does.

    It comes from the disk if that has the code for this very text, processor and LLVM.
    """

    def __init__(
        self, functions: Mapping[str, FunctionBuilder], target: Target, optimise: bool = True
    ) -> None:
        versions = load("tinygrad_mlp").__version__, llvmlite.__version__, llvm.llvm_version_info
        key = versions, target, optimise

        def compiled(text: str) -> bytes:
            return disk_cache.cached(
                f"{key}{text}", lambda: _object_code(text, target.machine(optimise))
            )

        machine, objects = (
            target.machine(optimise),
            parallel_map(compiled, sources(functions, target)),
        )
        # An engine starts from a module. If it kept that, the collector might free the module's
        # context first, and the module would then be freed twice.
        with parse(_header(target)) as empty:
            self._engine = llvm.create_mcjit_compiler(empty, machine)
            self._engine.remove_module(empty)
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.addresses = {name: self._engine.get_function_address(name) for name in functions}
