"""From a routine to the address of its machine code, by way of the cache."""

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba

from tapwise.backends.cpu import isa
from tapwise.backends.cpu.runtime import cache, numba_private, sources
from tapwise.backends.cpu.runtime.numba_private import LOCK

ENTRY = "tapwise_entry"
_SOURCE = sources.fingerprint(__name__)
_addresses: dict[str, int] = {}

if hasattr(os, "register_at_fork"):
    # A child must not inherit a compiler that another thread has left halfway, nor its lock.
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


def address_of(identity: str, lower: Callable[[], numba_private.Lowered]) -> int:
    """The C function that `lower` describes. `identity` must change whenever its result could."""
    if identity not in _addresses:
        with LOCK:
            if identity not in _addresses:
                key = repr((identity, _SOURCE, isa.host(), numba.__version__, llvmlite.__version__))
                code = cache.read(key)
                if code is None:
                    with _collector_paused():
                        code = machine(isa.host()).emit_object(optimised(lower(), isa.host()))
                    cache.write(key, code)
                _addresses[identity] = _load(code)
    return _addresses[identity]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Numba makes so many objects that Python would spend a fifth of the time searching them for cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def machine(processor: isa.Processor) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The linker may put code and constants more than 2 GiB apart, at which a small code model aborts the process.
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name, features=processor.features, opt=3, codemodel="jitdefault", jit=True
    )


def optimised(lowered: numba_private.Lowered, processor: isa.Processor) -> llvm.ModuleRef:
    module, target = numba_private.link(lowered, ENTRY), machine(processor)
    module.triple, module.data_layout = processor.triple, str(target.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != ENTRY:
            symbol.linkage = "internal"
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    # Kernels state their own vectors, and the automatic kind would only add to the time to compile.
    tuning.loop_vectorization = tuning.loop_interleaving = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(target, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def _load(code: bytes) -> int:
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(ENTRY)
    library = builder.link(_linker(), os.urandom(8).hex())
    library.detach()  # never unloaded: the pool's threads run such code until the process ends
    return int(library[ENTRY])


@functools.cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(machine(isa.host()))
