"""Compile a unit's IR to an object file for the host."""

import llvmlite.binding as llvm

from harness.native.object_files import host as host
from harness.native.object_files import target_machine


def compile_unit(text: str) -> bytes:
    """Return the object file for a module of LLVM IR. Three passes give most of the speed of -O2 in far less time."""
    machine = target_machine()
    # The module is closed here, or after an exception the garbage collector could free its context first.
    with llvm.parse_assembly(text, llvm.create_context()) as module:
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
        return bytes(machine.emit_object(module))
