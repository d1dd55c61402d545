"""Compiles LLVM IR to machine code. This is the only module that imports llvmlite."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Protocol

from monro.frozen import frozen_dataclass
from monro.storage.disk_cache import compute_key, read_entry, write_entry

# This file chooses LLVM's options and passes, so it is part of the key of all machine code.
_MODULE_SOURCE = Path(__file__).read_bytes()


class NativeLibrary(Protocol):
    """Machine code that is loaded in this process. It is freed when this object is."""

    def get_function_address(self, name: str) -> int: ...


@frozen_dataclass
class CompileTarget:
    """An LLVM target triple, processor name and feature string."""

    triple: str
    cpu: str
    features: str = ""

    @property
    def has_avx512(self) -> bool:
        """Whether the target has AVX-512, whose register file holds four times as many floats as AVX2's or NEON's."""
        return "+avx512f" in self.features or self.cpu == "x86-64-v4"


@cache
def _load_llvm() -> Any:
    """Import and initialise `llvmlite.binding`, which has no type information."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@cache
def _detect_host_target() -> CompileTarget:
    llvm = _load_llvm()
    return CompileTarget(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def get_current_target() -> CompileTarget:
    """Return the host processor, or the older one that the environment variable MONRO_CPU names (e.g. x86-64-v3)."""
    cpu = os.environ.get("MONRO_CPU")
    return CompileTarget(_detect_host_target().triple, cpu) if cpu else _detect_host_target()


def _create_machine(target: CompileTarget) -> Any:
    return (
        _load_llvm()
        .Target.from_triple(target.triple)
        .create_target_machine(cpu=target.cpu, features=target.features, opt=1, jit=True)
    )


# A machine takes milliseconds to set up at its first compilation. llvmlite's lock serialises its use.
_get_compiling_machine = cache(_create_machine)


def _parse_module(ir_text: str, target: CompileTarget, machine: Any) -> Any:
    module = _load_llvm().parse_assembly(ir_text)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    return module


def _prepare_module(ir_text: str, target: CompileTarget) -> tuple[Any, Any]:
    """Return llvmlite's verified and optimised module, and its target machine."""
    llvm, machine = _load_llvm(), _get_compiling_machine(target)
    module = _parse_module(ir_text, target, machine)
    module.verify()
    # The emitter has already shared and hoisted expressions, so LLVM's full pipeline would only cost time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return module, machine


def _compile_object_code(ir_text: str, target: CompileTarget) -> bytes:
    module, machine = _prepare_module(ir_text, target)
    return bytes(machine.emit_object(module))


def _link_object_codes(object_codes: Iterable[bytes], target: CompileTarget) -> NativeLibrary:
    llvm, machine = _load_llvm(), _create_machine(target)  # The engine becomes its owner.
    engine = llvm.create_mcjit_compiler(_parse_module("", target, machine), machine)
    for object_code in object_codes:
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    library: NativeLibrary = engine
    return library


def compute_code_key(description: str, target: CompileTarget) -> str:
    """Return the cache key of the machine code for `target` of the IR that `description` determines."""
    import llvmlite

    versions = f"{llvmlite.__version__} {_load_llvm().llvm_version_info}"
    return compute_key(description, repr(target), versions, _MODULE_SOURCE)


def _load_object_code(ir_text: str, target: CompileTarget) -> bytes:
    key = compute_code_key(ir_text, target)
    if (object_code := read_entry(key)) is None:
        write_entry(key, object_code := _compile_object_code(ir_text, target))
    return object_code


@lru_cache(maxsize=64)
def _load_library(units: tuple[str, ...], target: CompileTarget) -> NativeLibrary:
    return _link_object_codes([_load_object_code(ir_text, target) for ir_text in units], target)


def load_library(units: tuple[str, ...]) -> NativeLibrary:
    """Link the IR of `units` for the current target. Each is taken from the disk cache, or is compiled."""
    return _load_library(units, get_current_target())


def load_cached_library(keys: Sequence[str], target: CompileTarget) -> NativeLibrary | None:
    """Link the machine code that the disk cache has for `keys` from `compute_code_key`. None if any is absent."""
    object_codes = list(filter(None, map(read_entry, keys)))
    return _link_object_codes(object_codes, target) if len(object_codes) == len(keys) else None


def compile_to_assembly(units: Iterable[str], target: CompileTarget) -> str:
    """Return the assembly for any `target`, to check that a kernel compiles on other platforms."""
    _load_llvm().initialize_all_targets()
    _load_llvm().initialize_all_asmprinters()
    prepared_units = (_prepare_module(ir_text, target) for ir_text in units)
    return "".join(machine.emit_assembly(module) for module, machine in prepared_units)
