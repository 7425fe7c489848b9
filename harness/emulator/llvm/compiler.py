"""Compile a unit's IR to an object file for the host, and load such a file."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock

from harness.emulator.llvm.unit import NAME


@cache
def host() -> str:
    """All that decides whether an object file can run here."""
    return " ".join([llvm.get_process_triple(), *map(str, llvm.llvm_version_info), *_processor()])


def _processor() -> tuple[str, str]:
    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell the features on every system
        return llvm.get_host_cpu_name(), ""


def _target_machine() -> Any:
    cpu, features = _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(cpu, features, opt=2, reloc=relocation, codemodel="jitdefault", jit=True)


@global_compiler_lock
def compile_unit(text: str) -> bytes:
    machine = _target_machine()
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
    return bytes(machine.emit_object(module))


class LoadedUnit:
    """A unit's code in memory, for as long as this object lives."""

    def __init__(self, object_file: bytes) -> None:
        with global_compiler_lock:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
            self._engine.finalize_object()
            self.address = int(self._engine.get_function_address(NAME))
