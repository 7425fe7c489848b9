"""All that the emulator must know of an instruction set. The rest of it is the same for Arm and for RISC-V."""

from collections.abc import Callable, Mapping
from typing import Any

import unicorn
from unicorn import arm_const, riscv_const

from harness.emulator.records import CCR, CPACR, FPU_ACCESS, PAGE, SCB_PAGE, UNALIGN_TRP, Stopped
from harness.errors import HarnessError
from harness.firmware.cores import Core
from harness.firmware.image import Image
from harness.timing import riscv, thumb
from harness.timing.instruction import LR, PC, SP, Instruction

Block = tuple[Instruction, ...]
Decoder = Callable[[bytes, int], Block]

_TRANSLATION_BYTES = 64 << 20  # Unicorn's own choice reserves 1 GiB for every engine
THUMB = 1 << 24  # in EPSR
# Peripherals, external memory controllers, the RP2040's single-cycle port, the core's own, and ROM tables.
_DEVICES = [(0x4000_0000, 1 << 29), (0xA000_0000, 1 << 16), (0xD000_0000, 1 << 20), (0xE000_0000, 1 << 20)]
_DEVICES.append((0xF000_0000, 1 << 16))


class Isa:
    page: int  # bytes in one of Unicorn's pages; a multiple of PAGE
    code_bit: int  # set in a pointer to code
    stack_alignment: int
    ids: Mapping[int, int]  # Unicorn's, by the decoder's numbers and in DWARF's order
    sp: int  # the decoder's number
    return_register: int
    link: str
    arguments: tuple[str, str]  # the first two
    scratch: str  # a register that no function expects anything in
    jump_to_scratch: bytes
    it_register = 0  # the id of the one with the IT state, if there is any
    portable: list[str]  # the registers that another engine needs
    devices: list[tuple[int, int]]  # start and size
    own_registers = range(0)  # among those, the core's, which need no rule
    own_memory: tuple[int, ...] = ()  # pages that act as RAM
    served: tuple[str, ...] = ()  # the instructions that are run in Python
    unknown: str  # its word for an instruction that does not exist
    _names: Any
    _prefix: str

    def register_id(self, name: str) -> int:
        return int(getattr(self._names, f"{self._prefix}{name.upper()}"))

    def new_unicorn(self, core: Core) -> unicorn.Uc:
        architecture, mode, model = self._model(core)
        uc = unicorn.Uc(architecture, mode, model)
        uc.ctl_set_tcg_buffer_size(_TRANSLATION_BYTES)  # before anything else, which would allocate it
        if uc.ctl_get_cpu_model() != model:
            raise HarnessError(f"Unicorn did not take the model for {core.name}; install the version that we require")
        return uc

    def leave_it(self, uc: unicorn.Uc) -> None:
        if self.it_register:
            uc.reg_write(self.it_register, THUMB)

    def decoder(self, uc: unicorn.Uc, address: int) -> Decoder:
        """For the block at which the engine stands."""
        raise NotImplementedError

    def checks_alignment(self, core: Core, read_word: Callable[[int], int]) -> bool:
        """Whether probes must check single loads and stores."""
        raise NotImplementedError

    def skip_start_up(self, uc: unicorn.Uc, write: Callable[[int, bytes], None], image: Image) -> None:
        """Do what compiled code expects of start-up code, but for its variables."""
        raise NotImplementedError

    def why_stopped(self, block: Block, pc: int) -> tuple[str, int | None] | None:
        """The cause and site, if Unicorn stopped by itself in a way that only this instruction set has."""
        raise NotImplementedError

    def _model(self, core: Core) -> tuple[int, int, int]:
        raise NotImplementedError


class Arm(Isa):
    page, code_bit, stack_alignment = PAGE, 1, 8
    ids = {n: getattr(arm_const, f"UC_ARM_REG_R{n}") for n in range(PC + 1)}  # noqa: RUF012
    sp, return_register, link, arguments = SP, LR, "lr", ("r0", "r1")
    scratch, jump_to_scratch = "r12", b"\x60\x47"
    it_register = arm_const.UC_ARM_REG_EPSR
    # CONTROL comes last, as it may drop the privilege to write the others.
    portable = [f"r{n}" for n in range(12)] + [f"d{n}" for n in range(16)]
    portable += ["apsr", "fpscr", "msp", "psp", "primask", "basepri", "faultmask", "control"]
    devices, own_registers, own_memory = _DEVICES, range(0xE000_0000, 0xE004_2000), (SCB_PAGE,)
    unknown = "undefined"
    _names, _prefix = arm_const, "UC_ARM_REG_"

    def decoder(self, uc: unicorn.Uc, address: int) -> Decoder:
        status = int(uc.reg_read(arm_const.UC_ARM_REG_XPSR))
        if not status & THUMB:
            raise Stopped(_without_thumb(address))
        return lambda code, start: thumb.decode(code, start, status >> 8 & 0xFC | status >> 25 & 3)

    def checks_alignment(self, core: Core, read_word: Callable[[int], int]) -> bool:
        if core.is_baseline:
            return core.family != core.cpu  # Unicorn's own Cortex-M0 does it
        return bool(read_word(CCR) & UNALIGN_TRP)

    def skip_start_up(self, uc: unicorn.Uc, write: Callable[[int, bytes], None], image: Image) -> None:
        write(CPACR, FPU_ACCESS.to_bytes(4, "little"))

    def why_stopped(self, block: Block, pc: int) -> tuple[str, int | None] | None:
        left = bool(block) and block[-1].is_branch and all(instruction.address != pc for instruction in block)
        return (_without_thumb(pc), None) if left else None

    def _model(self, core: Core) -> tuple[int, int, int]:
        # UC_MODE_MCLASS would replace the model by Cortex-M33, which runs nearly anything.
        name = core.family.removesuffix("plus").replace("-", "_").upper()
        return unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB, getattr(arm_const, f"UC_CPU_ARM_{name}")


class Riscv(Isa):
    page, code_bit, stack_alignment = 4096, 0, 16
    ids = {riscv.X0 + n: riscv_const.UC_RISCV_REG_X0 + n for n in range(32)}  # noqa: RUF012
    sp, return_register, link, arguments = riscv.SP, riscv.RA, "ra", ("a0", "a1")
    scratch, jump_to_scratch = "t1", b"\x67\x00\x03\x00"
    portable = [f"x{n}" for n in range(1, 32)]  # noqa: RUF012
    # RISC-V fixes no addresses. Many chips follow Arm's; the rest are those of SiFive, QEMU, Espressif and Nuclei.
    devices = [*_DEVICES, (0x0200_0000, 1 << 16), (0x0C00_0000, 1 << 22), (0x1000_0000, 1 << 20)]  # noqa: RUF012
    devices += [(0x6000_0000, 1 << 20), (0xD100_0000, 1 << 25)]
    served = riscv.SYSTEM  # Unicorn's counters follow the host's clock, and it knows no vendor's CSR
    unknown = "illegal"
    _names, _prefix = riscv_const, "UC_RISCV_REG_"

    def decoder(self, uc: unicorn.Uc, address: int) -> Decoder:
        return riscv.decode

    def checks_alignment(self, core: Core, read_word: Callable[[int], int]) -> bool:
        return True  # Hazard3 traps, as do most microcontrollers

    def skip_start_up(self, uc: unicorn.Uc, write: Callable[[int, bytes], None], image: Image) -> None:
        uc.reg_write(riscv_const.UC_RISCV_REG_GP, image.address_of("__global_pointer$") or 0)
        uc.reg_write(riscv_const.UC_RISCV_REG_TP, image.address_of("__tls_base") or 0)  # as picolibc names it

    def why_stopped(self, block: Block, pc: int) -> tuple[str, int | None] | None:
        return (
            "illegal instruction, as from __builtin_trap or a failed assertion",
            pc - 4,
        )  # Unicorn adds 4 after any trap

    def _model(self, core: Core) -> tuple[int, int, int]:
        return unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32, riscv_const.UC_CPU_RISCV32_SIFIVE_E31


def isa_of(image: Image) -> Isa:
    return Riscv() if image.architecture.is_riscv else Arm()


def _without_thumb(address: int) -> str:
    return f"jump to {address:#010x} without the Thumb bit, as through a null or damaged pointer"
