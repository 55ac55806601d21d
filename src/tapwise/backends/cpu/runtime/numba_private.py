"""Numba as a front end only: Python in, unoptimised LLVM IR out. All use of its compiler's internals is here.

`njit` optimises each function, and generates its machine code, once alone and again inside every caller.
Doing both once for a whole kernel is several times faster, and yields an object file that loads without Numba.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import codegen, compiler, registry
from numba.core.compiler_lock import global_compiler_lock

#: Guards Numba and LLVM, neither of which is thread-safe.
LOCK = global_compiler_lock
_UNUSED_PASSES = {"with_lifting", "inline_closure_likes", "inline_inlinables", "inline_overloads", "nopython_rewrites"}


class _Library(codegen.CodeLibrary):  # type: ignore[misc]
    """Collects a function's IR and the libraries of its callees."""

    def __init__(self, name: str) -> None:
        super().__init__(registry.cpu_target.target_context.codegen(), name)
        self.modules: list[ir.Module] = []
        self.callees: list[Any] = []

    def add_ir_module(self, ir_module: ir.Module) -> None:
        self.modules.append(ir_module)

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def _unused(self, *arguments: object) -> None:
        raise NotImplementedError("this library is never executed")

    finalize = get_function = get_llvm_str = get_asm_str = _unused


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    """Numba's passes, without those for arrays and closures. Kernels have neither, and compile a tenth sooner."""

    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [entry for entry in manager.passes if entry[0].name() not in _UNUSED_PASSES]
        return [manager]


class Lowered(NamedTuple):
    """A function, typed for one signature."""

    signature: Any
    descriptor: Any
    library: _Library

    @property
    def definition(self) -> ir.Function:
        return self.library.modules[0].get_global(self.descriptor.mangled_name)

    def call(self, context: Any, builder: ir.IRBuilder, arguments: Any) -> ir.Value:
        """Emits a call from another function that Numba is lowering."""
        context.add_linking_libs([self.library])
        return context.call_internal(builder, self.descriptor, self.signature, arguments)


def lower(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Lowered:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt, flags.error_model = False, "numpy"  # no allocation, and no exception on a division by zero
    target, library = registry.cpu_target, _Library(function.__qualname__)
    pipeline = _Pipeline(target.typing_context, target.target_context, library, argument_types, None, flags, {})
    result = pipeline.compile_extra(function)
    return Lowered(result.signature, result.fndesc, library)


def function_type(function: Any) -> Any:
    """The type that lets an intrinsic be passed as an argument."""
    context = registry.cpu_target.typing_context
    context.refresh()
    return context.resolve_value_type(function)


def link(lowered: Lowered, name: str) -> llvm.ModuleRef:
    """One module with all that `lowered` calls, and a C function `name` that calls it and returns nothing."""
    context, signature = registry.cpu_target.target_context, lowered.signature
    entry = context.create_module(name)
    parameters = [context.get_value_type(argument) for argument in signature.args]
    function = ir.Function(entry, ir.FunctionType(ir.VoidType(), parameters), name)
    builder = ir.IRBuilder(function.append_basic_block())
    context.call_internal_no_propagate(builder, lowered.descriptor, signature, function.args)
    builder.ret_void()

    linked = llvm.parse_assembly(str(entry))
    for module in _modules(lowered.library, set()):
        linked.link_in(module)
    return linked


def _modules(library: Any, seen: set[int]) -> Iterator[llvm.ModuleRef]:
    if id(library) in seen:
        return
    seen.add(id(library))
    if isinstance(library, _Library):
        yield from (llvm.parse_assembly(str(module)) for module in library.modules)
        for callee in library.callees:
            yield from _modules(callee, seen)
    else:  # one of Numba's own, such as `min`
        yield library._get_module_for_linking().clone()
