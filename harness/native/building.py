"""Compile a function with Numba, to an object file that runs without Numba."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, sigutils
from numba.cpython.unsafe.numbers import leading_zeros
from numba.extending import lower_builtin, overload_method, register_jitable, type_callable, typeof_impl

from harness.native import language, object_files

# With NumPy's rules for division, and all calls inlined, LLVM can drop Numba's checks for exceptions.
_OPTIONS = {"error_model": "numpy", "forceinline": True}


def build(function: Callable[..., Any], signature: str, name: str) -> bytes:
    """Return an object file that holds the function as a C function with this name."""
    while language.compiled_functions:
        register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(language.compiled_functions.pop())
    built = numba.cfunc(signature, **_OPTIONS)(function)
    module = llvm.parse_assembly(built.inspect_llvm(), llvm.create_context())
    for value in (*module.functions, *module.global_variables):
        if value.name != built.native_name and not value.is_declaration:
            value.linkage = "internal"
    module.get_function(built.native_name).name = name
    machine = object_files.target_machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


def load_runtime() -> None:
    """Make Numba's own C functions known to LLVM, as its first compilation does."""
    numba.cfunc("void()")(lambda: None)


@typeof_impl.register(language.RecordType)
def _type_of_record(record: Any, _: Any) -> Any:
    return types.DType(numba.from_dtype(np.dtype(record)))


@typeof_impl.register(language.External)
def _type_of_external(function: language.External, _: Any) -> Any:
    arguments, result = sigutils.normalize_signature(function.signature)
    return types.ExternalFunction(function.name, result(*arguments))


@overload_method(types.Integer, "bit_length")
def _bit_length(number: Any) -> Any:
    """Supply a method that Numba lacks. It is right for numbers that are not negative."""

    def bit_length(number: Any) -> Any:
        return 64 - leading_zeros(np.int64(number))

    return bit_length


@type_callable(language.at)
def _type_at(_: Any) -> Any:
    def signature(address: Any, kind: Any) -> Any:
        result = kind.dtype if isinstance(kind.dtype, types.Record) else types.CPointer(kind.dtype)
        return result(types.int64, kind)

    return signature


@lower_builtin(language.at, types.int64, types.Any)
def _lower_at(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))


@type_callable(language.copy)
def _type_copy(_: Any) -> Any:
    return lambda destination, source, size: types.void(types.int64, types.int64, types.int64)


@lower_builtin(language.copy, types.int64, types.int64, types.int64)
def _lower_copy(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
    pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2]]
    cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)
    return context.get_dummy_value()


@type_callable(language.call)
def _type_call(_: Any) -> Any:
    return lambda function, arguments: types.int64(types.int64, types.UniTuple(types.int64, len(arguments)))


@lower_builtin(language.call, types.int64, types.UniTuple)
def _lower_call(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
    passed = cgutils.unpack_tuple(builder, arguments[1])
    kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * len(passed))
    return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), passed)
