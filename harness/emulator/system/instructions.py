"""Run the rare instructions that neither engine does: sleep, supervisor calls, traps, CSRs and coprocessors."""

from harness.emulator import registers as r
from harness.emulator.cpu import Cpu
from harness.emulator.machine import Stopped
from harness.emulator.system import csrs, nvic, semihosting
from harness.emulator.system.exceptions import Exceptions
from harness.emulator.system.pico import coprocessors
from harness.emulator.system.state import Sleep
from harness.emulator.system.timeline import Timeline
from harness.isa.instruction import Instruction
from harness.isa.instruction_set import place

_SLEEPS = {"wfi": Sleep.WFI, "wfe": Sleep.WFE}
# The cause of the fault for each instruction that ends a run. `{}` stands for the instruction's text.
_TRAPS = {
    "ecall": "environment call `ecall`, which the emulator does not deliver; if it starts an RTOS, stop before that",
    "bkpt": "breakpoint `{}`, as from a failed assertion",
    "ebreak": "breakpoint `ebreak`, as from __builtin_trap or a failed assertion",
    "udf": "undefined instruction `{}`, as from __builtin_trap or a failed assertion",
}


class Instructions:
    """Runs the instruction for which the Cpu has stopped with `Stop.SERVE`."""

    def __init__(self, cpu: Cpu, timeline: Timeline, exceptions: Exceptions) -> None:
        self.output = bytearray()  # what the firmware has printed through semihosting
        self._cpu = cpu
        self._timeline = timeline
        self._exceptions = exceptions
        self._csr_polls = csrs.CsrPolls()

    def run(self, now: int) -> Sleep | None:
        """Run the instruction just before the Cpu's position. If it puts the core to sleep, return how."""
        cpu = self._cpu
        state = self._timeline.around.registers
        instruction = next(found for found in cpu.code.current.instructions if found.end == cpu.position.pc)
        name = instruction.name
        if name in _SLEEPS:
            return _SLEEPS[name]
        if name == "sev":
            state.has_event = True
        elif name == "svc":
            self._call_supervisor(instruction)
        elif semihosting.is_call(instruction, cpu.memory):
            self._call_host(instruction.address)
        elif name == "csr":
            self._run_csr(instruction, state.csrs, now)
        elif name == "mret":
            cpu.branch(state.csrs.get(csrs.MEPC, 0) & ~1)
        elif name == "mrs":  # this and the next reach a register of the Non-secure state, which keeps what is written
            cpu.registers[instruction.word >> 8 & 15] = state.csrs.get(instruction.word & 0xFF, 0)
        elif name == "msr":
            state.csrs[instruction.word & 0xFF] = int(cpu.registers[instruction.word >> 16 & 15])
        elif name in _TRAPS:
            raise Stopped(_TRAPS[name].format(instruction.text), instruction.address)
        else:
            coprocessors.run(instruction, cpu)
        return None

    def _call_supervisor(self, instruction: Instruction) -> None:
        around = self._timeline.around
        call = f"supervisor call `{instruction.text}`"
        if self._cpu.position.step:
            raise Stopped(f"{call} inside an IT block", instruction.address)
        if not around.registers.nvic.preempts(nvic.SVCALL, self._cpu.registers):
            raise Stopped(f"{call} while its priority is masked, which is a HardFault", instruction.address)
        if not self._exceptions.has_handler(nvic.SVCALL):
            raise Stopped(f"{call}, for which there is no handler", instruction.address)
        self._exceptions.enter(nvic.SVCALL, around)

    def _call_host(self, site: int) -> None:
        registers = self._cpu.registers
        first, second = self._cpu.isa.arguments
        result = semihosting.serve(int(registers[first]), int(registers[second]), self._cpu.memory, self.output, site)
        registers[first] = result % 2**32

    def _run_csr(self, instruction: Instruction, stored: dict[int, int], now: int) -> None:
        cpu = self._cpu
        source = int(cpu.registers[place(instruction.sources[0])])
        counts = csrs.Counts(now, self._timeline.retired())
        value = csrs.execute(instruction.word, source, stored, counts, cpu.core.extensions, instruction.address)
        cpu.registers[r.PRIMASK] = stored.get(csrs.MSTATUS, 0) & csrs.MIE
        for register in instruction.results:
            cpu.registers[place(register)] = value
            self._csr_polls.note(instruction.address, value, cpu.batch.start_cycles, now)
