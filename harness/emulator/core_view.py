"""A chip's registers and memory under the names that GDB knows them by."""

from harness.emulator import registers as r
from harness.emulator.machine import Step
from harness.emulator.system.chip import System
from harness.gdb.packets import Refused
from harness.gdb.server import Debuggee, RegisterDescription
from harness.isa.instruction import PC, S0, SP

_ARM_NAMES = [*(f"r{number}" for number in range(13)), "sp", "lr", "pc"]
_TYPES = {"sp": "data_ptr", "pc": "code_ptr"}
_SYSTEM = {"primask": r.PRIMASK, "basepri": r.BASEPRI, "faultmask": r.FAULTMASK, "control": r.CONTROL}


class CoreView(Debuggee):
    """The half of a debuggee that looks at a halted chip. A subclass makes it run."""

    def __init__(self, chip: System) -> None:
        self.chip = chip
        self.cpu = cpu = chip.cpu
        if cpu.core.is_riscv:
            self.architecture = "riscv:rv32"
            groups = {"riscv.cpu": [*(f"x{number}" for number in range(32)), "pc"]}
            self._places = {f"x{number}": number for number in range(32)}
        else:
            self.architecture = "arm"
            doubles = {f"d{number}": S0 + 2 * number for number in range(16)}
            groups = {"arm.m-profile": [*_ARM_NAMES, "xpsr"], "arm.m-system": ["msp", "psp", *_SYSTEM]}
            if cpu.core.fpu:
                groups["arm.vfp"] = [*doubles, "fpscr"]
            self._places = {name: number for number, name in enumerate(_ARM_NAMES[:PC])}
            self._places |= _SYSTEM | doubles | {"xpsr": r.APSR, "fpscr": r.FPSCR}
        self.registers = []
        for feature, names in groups.items():
            for name in names:
                is_double = name.startswith("d")
                nbytes = 8 if is_double else 4
                kind = "ieee_double" if is_double else _TYPES.get(name, "uint32")
                self.registers.append(
                    RegisterDescription(name, len(self.registers), f"org.gnu.gdb.{feature}", nbytes, kind)
                )

    @property
    def pc(self) -> int:
        position = self.cpu.position
        return Step.from_address(position.step).address if position.step else position.pc

    def read_register(self, register: RegisterDescription) -> bytes:
        words = self.cpu.registers
        if register.name == "pc":
            return self.pc.to_bytes(4, "little")
        if register.name == "xpsr":
            return int(words[r.APSR] | words[r.IPSR] | r.THUMB).to_bytes(4, "little")
        return bytes(words[self._place(register) :].tobytes()[: register.nbytes])

    def write_register(self, register: RegisterDescription, data: bytes) -> None:
        value = int.from_bytes(data, "little")
        if register.name == "pc":
            self.jump(value & ~1)
        elif register.name == "xpsr":
            self.cpu.registers[r.APSR] = value & r.APSR_BITS
        elif register.name != "x0":
            for number in range(register.nbytes // 4):
                self.cpu.registers[self._place(register) + number] = value >> 32 * number & 0xFFFF_FFFF

    def jump(self, address: int) -> None:
        """Go on at an address that the debugger has written to the PC."""
        self.cpu.jump(address)

    def read(self, address: int, size: int) -> bytes:
        """Return memory, or the core's own settings. Other peripherals are refused, as a read could change them."""
        if self.chip.peripherals.are_settings(address, size):
            return self.chip.peripherals.read_settings(address, size)
        data = self.cpu.memory.read(address, size)
        if not data:
            raise Refused
        return data

    def write(self, address: int, data: bytes) -> None:
        if not self.cpu.memory.holds(address, len(data), writable=True):
            raise Refused
        self.cpu.memory.write(address, data)

    def _place(self, register: RegisterDescription) -> int:
        """Return where the register file keeps a register."""
        if register.name not in ("msp", "psp"):
            return self._places[register.name]
        uses_process_stack = bool(self.cpu.registers[r.CONTROL] & r.SPSEL)
        return SP if uses_process_stack == (register.name == "psp") else r.OTHER_SP
