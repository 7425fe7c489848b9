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
from harness.emulator.unicorn import c_api, devices, hooks
from harness.emulator.unicorn.windows import commit_translation_buffer
from harness.errors import HarnessError
from harness.isa.cores import Core
from harness.isa.instruction import PC, S0
from harness.isa.sets import instruction_set_of
from harness.native import address_of

# It takes an address, a size in bytes, and the value if the access is a write. For a read, it returns the value.
PeripheralAccess = Callable[[int, int, int | None], int]

_TRANSLATION_BYTES = 32 << 20  # Unicorn's own choice reserves 1 GiB for every engine
_SFPA = 8  # in Armv8-M's CONTROL
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint64)


class UnicornEngine:
    """One instance of Unicorn, which the driver starts through `hand_over.run`. Between runs it holds no state."""

    def __init__(self, core: Core, machine: Machine, arena: Array, device: PeripheralAccess, has_divider: bool) -> None:
        self.uc = uc = _new_unicorn(core)
        self._handle = uc._uch  # noqa: SLF001 - the binding takes only Python functions as callbacks
        uc.ctl_set_tlb_mode(unicorn.UC_TLB_VIRTUAL)
        uc.ctl_exits_enabled(True)  # with none set: a stop address leaks memory at every start
        uc.mem_map_ptr(0, len(arena), unicorn.UC_PROT_ALL, address_of(arena))
        self.devices = self._map_devices(machine, device, has_divider)
        for kind, hook in ((unicorn.UC_HOOK_TLB_FILL, hooks.on_page), (unicorn.UC_HOOK_CODE, hooks.on_instruction)):
            unused = ctypes.byref(ctypes.c_size_t())
            _check(uclib.uc_hook_add(self._handle, unused, kind, hook.address, address_of(machine), 1, 0))
        self._list_registers(core, machine)

    def forget_pages(self) -> None:
        """Have Unicorn ask again where each page lies, after the page tables have changed."""
        self.uc.ctl(unicorn.UC_CTL_TLB_FLUSH, unicorn.UC_CTL_IO_WRITE)

    def forget_code(self, start: int, end: int) -> None:
        """Drop Unicorn's translation of these addresses, as it never notices that their code has changed."""
        self.uc.ctl_remove_cache(start, end)

    def _map_devices(self, machine: Machine, device: PeripheralAccess, has_divider: bool) -> devices.Devices:
        """Map the one page through which Unicorn reaches all peripherals. The machine tells which is meant."""

        def reach(offset: int, size: int, value: int | None) -> int:
            first = machine.bus.device_address
            return device(first + (offset - first) % PAGE, size, value)

        self._read = _CALLBACK(lambda _, offset, size, __: reach(offset, size, None))
        self._write = _CALLBACK(lambda _, offset, size, value: reach(offset, size, value))
        read, write = (ctypes.cast(callback, ctypes.c_void_p).value for callback in (self._read, self._write))
        record = devices.Devices(address_of(machine), read, write, has_divider)
        shared = address_of(record)
        on_read = devices.on_read.address
        on_write = devices.on_write.address
        _check(uclib.uc_mmio_map(self._handle, c_api.DEVICES, PAGE, on_read, shared, on_write, shared))
        return record

    def _list_registers(self, core: Core, machine: Machine) -> None:
        """Tell compiled code which registers to hand over, by Unicorn's ids and by their host addresses."""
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
            # Without these bits, Unicorn's first float instruction would wipe FPSCR.
            self.uc.reg_write(arm_const.UC_ARM_REG_CONTROL, r.FPCA | _SFPA)
        self._ids = np.array(list(places), np.int32)
        self._homes = np.array([machine.registers + 4 * place for place in places.values()], np.int64)
        reference.float_count = len(places) - reference.core_count
        reference.ids = address_of(self._ids)
        reference.homes = address_of(self._homes)
        reference.code_bit = instruction_set_of(core).code_bit
        reference.uc = self._handle.value


def _new_unicorn(core: Core) -> Any:
    if core.is_riscv:
        model = riscv_const.UC_CPU_RISCV32_SIFIVE_E31
        uc = unicorn.Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32, model)
    else:
        # UC_MODE_MCLASS would replace the model by Cortex-M33, which runs nearly anything.
        model = getattr(arm_const, f"UC_CPU_ARM_{core.family.removesuffix('plus').replace('-', '_').upper()}")
        uc = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB, model)
    uc.ctl_set_tcg_buffer_size(_TRANSLATION_BYTES)  # before anything else, which would allocate it
    commit_translation_buffer(uc)
    if uc.ctl_get_cpu_model() != model:
        raise HarnessError(f"Unicorn did not take the model for {core.name}; install the version that we require")
    return uc


def _check(status: int) -> None:
    if status != unicorn.UC_ERR_OK:
        raise HarnessError(f"Unicorn failed to set up: {unicorn.UcError(status)}")
