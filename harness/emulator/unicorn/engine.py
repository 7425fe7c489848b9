"""Set Unicorn up to run in a machine's arena, with the hooks of hooks.py."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import unicorn
from unicorn import arm_const, riscv_const
from unicorn.unicorn_py3.unicorn import uclib

from harness.calling.values import Array
from harness.emulator import registers as r
from harness.emulator.machine import Machine
from harness.emulator.pages import PAGE
from harness.emulator.unicorn import devices, hooks
from harness.emulator.unicorn.windows import commit_translation_buffer
from harness.errors import HarnessError
from harness.isa.cores import Core
from harness.isa.instruction import PC, S0
from harness.isa.sets import instruction_set_of
from harness.native import address_of

PeripheralAccess = Callable[[int, int, int | None], int]  # takes an address, a size and the value if it is a write

_TRANSLATION_BYTES = 32 << 20  # Unicorn's own choice reserves 1 GiB for every engine
_SFPA = 8  # in Armv8-M's CONTROL
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint64)


class UnicornEngine:
    """The driver runs it through `hooks.run`. It holds no state of the firmware between runs."""

    def __init__(self, core: Core, machine: Machine, arena: Array, device: PeripheralAccess, has_divider: bool) -> None:
        data = address_of(machine)
        self.uc = uc = _new_unicorn(core)
        uc.ctl_set_tlb_mode(unicorn.UC_TLB_VIRTUAL)
        uc.ctl_exits_enabled(True)  # with none set: a stop address leaks memory at every start
        uc.mem_map_ptr(0, len(arena), unicorn.UC_PROT_ALL, address_of(arena))

        def reach(offset: int, size: int, value: int | None) -> int:
            first = machine.bus.device_address
            return device(first + (offset - first) % PAGE, size, value)

        self._read = _CALLBACK(lambda _, offset, size, __: reach(offset, size, None))
        self._write = _CALLBACK(lambda _, offset, size, value: reach(offset, size, value))
        read, write = (ctypes.cast(callback, ctypes.c_void_p).value for callback in (self._read, self._write))
        self.devices = devices.Devices(data, read, write, has_divider)
        shared = address_of(self.devices)
        on_read = devices.on_read.address
        on_write = devices.on_write.address
        _check(uclib.uc_mmio_map(uc._uch, hooks.DEVICES, PAGE, on_read, shared, on_write, shared))
        for kind, hook in ((unicorn.UC_HOOK_TLB_FILL, hooks.on_page), (unicorn.UC_HOOK_CODE, hooks.on_instruction)):
            # The binding's own hook_add takes only Python functions.
            _check(uclib.uc_hook_add(uc._uch, ctypes.byref(ctypes.c_size_t()), kind, hook.address, data, 1, 0))

        if core.is_riscv:
            places = {riscv_const.UC_RISCV_REG_X0 + number: number for number in range(32)}
        else:
            places = {getattr(arm_const, f"UC_ARM_REG_R{number}"): number for number in range(PC)}
        reference = machine.reference
        reference.core_count = len(places)
        if core.fpu:
            # As doubles, because writing an odd single clears four bits of the even one.
            places |= {arm_const.UC_ARM_REG_D0 + number: S0 + 2 * number for number in range(16)}
            places[arm_const.UC_ARM_REG_FPSCR] = r.FPSCR
            uc.reg_write(arm_const.UC_ARM_REG_CONTROL, r.FPCA | _SFPA)  # or its first float instruction wipes FPSCR
        self._ids = np.array(list(places), np.int32)
        self._homes = np.array([machine.registers + 4 * place for place in places.values()], np.int64)
        reference.float_count = len(places) - reference.core_count
        reference.ids = address_of(self._ids)
        reference.homes = address_of(self._homes)
        reference.code_bit = instruction_set_of(core).code_bit
        reference.uc = uc._uch.value

    def forget_pages(self) -> None:
        self.uc.ctl(unicorn.UC_CTL_TLB_FLUSH, unicorn.UC_CTL_IO_WRITE)

    def forget_code(self, start: int, end: int) -> None:
        """Unicorn never notices that code has changed under its translation."""
        self.uc.ctl_remove_cache(start, end)


def _new_unicorn(core: Core) -> Any:
    if core.is_riscv:
        architecture, mode, model = (
            unicorn.UC_ARCH_RISCV,
            unicorn.UC_MODE_RISCV32,
            riscv_const.UC_CPU_RISCV32_SIFIVE_E31,
        )
    else:
        # UC_MODE_MCLASS would replace the model by Cortex-M33, which runs nearly anything.
        model = getattr(arm_const, f"UC_CPU_ARM_{core.family.removesuffix('plus').replace('-', '_').upper()}")
        architecture, mode = unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB
    uc = unicorn.Uc(architecture, mode, model)
    uc.ctl_set_tcg_buffer_size(_TRANSLATION_BYTES)  # before anything else, which would allocate it
    commit_translation_buffer(uc)
    if uc.ctl_get_cpu_model() != model:
        raise HarnessError(f"Unicorn did not take the model for {core.name}; install the version that we require")
    return uc


def _check(status: int) -> None:
    if status != unicorn.UC_ERR_OK:
        raise HarnessError(f"Unicorn failed to set up: {unicorn.UcError(status)}")
