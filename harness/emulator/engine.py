"""One Unicorn engine with its hooks, and the loop that runs a batch in it."""

import ctypes
import weakref
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import unicorn
from unicorn.unicorn_py3.unicorn import uclib

from harness.calling.plan import linked
from harness.calling.slots import Word
from harness.calling.values import Array
from harness.emulator import bus, csrs, meter, semihosting
from harness.emulator.edges import Edges
from harness.emulator.memory import Memory
from harness.emulator.memory_map import MemoryMap
from harness.emulator.program import Program
from harness.emulator.records import MACHINE, MOVE, NOWHERE, PAGE, TAILS, Stop, Stopped
from harness.errors import HarnessError
from harness.firmware.cores import Core
from harness.firmware.image import Image
from harness.profile import Stack

_SLICE_CYCLES = 4_000_000  # between returns to Python, which is where Ctrl-C is seen


_NO_BYTES = ctypes.c_char * 0
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint64)


class Engine:
    def __init__(self, image: Image, core: Core, layout: MemoryMap, max_cycles: int) -> None:
        self._record = np.zeros(1, MACHINE)
        self.machine: Any = self._record[0]
        self.machine["address"] = self._data = self._record.ctypes.data
        self.machine["max_cycles"] = self.max_cycles = max_cycles
        self.isa = isa = layout.isa
        self._extensions = core.extensions
        self.machine["pc_id"], self.machine["sp_id"] = isa.register_id("pc"), isa.register_id("sp")
        self.machine["it_id"] = isa.it_register
        self.output = bytearray()  # through semihosting
        self._csrs: dict[int, int] = {}
        self._polls = csrs.Polls()
        self.memory = Memory(layout, image, self.machine)
        self.edges = Edges(core, self.memory, self.machine)
        self._program: Program | None = None
        self._code_hooks: dict[tuple[int, int], ctypes.c_size_t] = {}
        self._block_hook = ctypes.c_size_t()
        self._meter: tuple[Any, int] = meter, self._data  # what counts, and the record that it is given
        self._tracer: Any = None
        self._profiles = 0  # that are open; a failed budget takes one inside the user's
        self._callbacks: dict[object, Any] = {}
        self._error: BaseException | None = None  # from one of them

        self.uc = uc = isa.new_unicorn(core)
        uc.ctl_set_tlb_mode(unicorn.UC_TLB_VIRTUAL)
        uc.ctl_exits_enabled(True)  # with none set: a stop address leaks memory at every call
        arena = self.memory.arena
        uc.mem_map_ptr(0, len(arena), unicorn.UC_PROT_ALL, arena.ctypes.data)
        _check(
            uclib.uc_mmio_map(uc._uch, TAILS, len(arena), bus.on_tail_read, self._data, bus.on_tail_write, self._data)
        )
        read = self._callback("read", lambda engine, offset, size, _: engine._reach(offset, size, None))
        write = self._callback("write", Engine._reach)
        _check(uclib.uc_mmio_map(uc._uch, bus.DEVICES, isa.page, read, 0, write, 0))
        self._add_hook(unicorn.UC_HOOK_TLB_FILL, bus.on_page)
        self._hook_blocks()
        self._add_hook(unicorn.UC_HOOK_INSN_INVALID, meter.on_invalid)
        self.set_register("pc", self.memory.return_address | isa.code_bit)
        self.scene, self._power_on, self._row_context = (uc.context_save() for _ in range(3))
        self.machine["row_context"] = self._row_context.context.value
        self.machine["scene"] = self.scene.context.value

    def run(self, program: Program, rows: Array, undo_to: Any = None) -> Array:
        """Run every row. With a Unicorn context in `undo_to`, undo each."""
        machine = self.machine
        if program is not self._program or undo_to is not None:
            self._prepare(program)
        for offset, contents in program.constants:
            self.memory.arena[offset : offset + len(contents)] = contents
        if self.edges.outdated():
            self.forget_code()
        # A fault's diagnosis may run on, so both stay alive.
        count, result = len(rows), program.plan.result
        self._batch = rows, results = linked(rows, program.pointers), np.zeros(count * result.itemsize, np.uint8)
        machine["inputs"], machine["results"] = _address(rows), _address(results)
        machine["context"] = 0 if undo_to is None else undo_to.context.value
        machine["row"], machine["rows"] = -1, count
        machine["previous"], machine["row_cycles"] = NOWHERE, machine["cycles"]
        for address, size in program.variables:
            self.memory.note_write(address, size)
        try:
            self.advance(self.memory.return_address, ())
        finally:
            machine["context"] = 0
        del self._batch
        return np.ndarray(count, result, results)

    def advance(self, address: int, stops: Collection[int]) -> int:
        """Run from `address` until the batch is done, or up to a block at one of `stops`. Gives where that is."""
        machine = self.machine
        while True:
            start = int(machine["cycles"])
            machine["stop"], machine["pause_at"] = 0, start + _SLICE_CYCLES
            end, deadline = int(machine["row_cycles"]) + self.max_cycles, self.deadline(address)
            machine["limit"] = limit = min(start + _SLICE_CYCLES, end, end if deadline is None else deadline)
            uclib.uc_emu_start(
                self.uc._uch, address | self.isa.code_bit, 0, 0, 0
            )  # its status says less than `stop` does
            if self._error:
                error, self._error = self._error, None
                raise error
            stop, address = int(machine["stop"]), int(machine["site"])
            if stop == Stop.DONE or (address in stops and stop in (Stop.NEW_EDGE, Stop.SERVE)):
                return address
            if stop == Stop.NEW_EDGE:
                self._learn(int(machine["detail"]))
            elif stop == Stop.NEW_CODE:
                self.forget_code()
            elif stop == Stop.SERVE:
                address = self._serve_riscv(address)
            elif stop not in (Stop.PAUSE, Stop.HANG):
                raise Stopped
            elif machine["cycles"] == start:  # not one more block fits, so this limit is the cause
                if limit == end:
                    machine["stop"] = Stop.HANG.value
                    raise Stopped
                address = self.on_deadline(address)

    def deadline(self, address: int) -> int | None:
        """The count of cycles at which `on_deadline` is due. It is asked whenever the engine is about to go on."""
        return None

    def on_deadline(self, address: int) -> int:
        """Gives the address at which to go on."""
        return address

    def csr_state(self) -> tuple[dict[int, int], csrs.Counts]:
        return self._csrs, (int(self.machine["cycles"]), int(self.machine["instructions"]))

    def semihost(self, site: int) -> None:
        first, second = self.isa.arguments
        result = semihosting.serve(self.register(first), self.register(second), self.memory, self.output, site)
        self.set_register(first, result % 2**32)

    def _serve_riscv(self, site: int) -> int:
        """Run one of `Isa.served`, and give the address at which to go on. Those that go on end their blocks."""
        instruction, (values, counts) = self.edges.blocks[int(self.machine["previous"])][-1], self.csr_state()
        name = instruction.name if instruction.address == site else None
        if name == "mret":
            return values.get(csrs.MEPC, 0) & ~1
        if name == "csr":
            source = sum(self.register(self.isa.ids[number]) for number in instruction.sources)
            value = csrs.execute(self.memory.read_word(site), source, values, counts, self._extensions, site)
            for number in instruction.results:
                self.uc.reg_write(self.isa.ids[number], value)
                self._polls.note(site, value, int(self.machine["row_cycles"]), counts[0])
        elif name == "ebreak" and semihosting.is_riscv_call(self.memory, site):
            self.semihost(site)
        else:
            raise Stopped
        return instruction.end

    def on_device(self, address: int, size: int, value: int | None, site: int) -> int:
        """Answer a read, or with a value a write, in the pages of `Memory.map_devices`."""
        raise NotImplementedError

    def watch(self, address: int, callback: Callable[[Any, int], None]) -> tuple[int, ctypes.c_size_t]:
        """Call back with this engine and the address, before each run of the instruction there."""
        handle = ctypes.c_size_t()
        function = self._callback(id(handle), lambda engine, *_: callback(engine, address))
        self._add_hook(unicorn.UC_HOOK_CODE, function, handle, address, address)
        self.uc.ctl_remove_cache(address, address + 2)
        self._callbacks[id(handle), "handle"] = handle
        return address, handle

    def unwatch(self, watch: tuple[int, ctypes.c_size_t]) -> None:
        address, handle = watch
        uclib.uc_hook_del(self.uc._uch, handle)
        self.uc.ctl_remove_cache(address, address + 2)
        del self._callbacks[id(handle)], self._callbacks[id(handle), "handle"]

    def cancel(self, error: BaseException) -> None:
        """From another thread: the run raises this at its next pause."""
        self._error = error

    def stop_here(self, address: int) -> None:
        """End the run from a callback. Inside IT, it ends with the block."""
        self.machine["stop"], self.machine["site"], self.machine["limit"] = Stop.DONE.value, address, -1
        self.uc.emu_stop()

    def register(self, register: int | str) -> int:
        return int(self.uc.reg_read(self.isa.register_id(register) if isinstance(register, str) else register))

    def portable_registers(self) -> dict[str, int] | None:
        """The core's state for another engine. None if it has a stack limit, which Unicorn does not let us read."""
        if any(block[-1].name == "msr" and "splim" in block[-1].text for block in self.edges.blocks.values()):
            return None
        return {name: self.register(name) for name in self.isa.portable}

    def context_with(self, registers: dict[str, int]) -> Any:
        self.uc.context_restore(self._power_on)
        for name, value in registers.items():
            self.set_register(name, value)
        return self.uc.context_save()

    def set_register(self, name: str, value: int) -> None:
        self.uc.reg_write(self.isa.register_id(name), value)

    def argument_word(self, word: Word) -> bytes:
        """At a function's first instruction."""
        if isinstance(word, str):
            return self.register(word).to_bytes(4, "little")
        return self.memory.read_checked(self.register("sp") + word, 4)

    def _reach(self, offset: int, size: int, value: int | None) -> int:
        page, site = divmod(int(self.machine["accessor"]), 1 << 32)
        self._flush_tlb()
        return self.on_device(page * PAGE + offset, size, value, site)

    def _callback(self, key: object, function: Callable[[Any, int, int, int], int | None]) -> int:
        """A C pointer to a Python function. It holds the engine weakly, so that the engine is freed when dropped."""
        engine = weakref.proxy(self)

        def guarded(_: int, first: int, second: int, third: int) -> int:
            try:
                return 0 if engine._error else function(engine, first, second, third) or 0
            except BaseException as error:  # ctypes would print it and carry on
                engine._fail(error)
                return 0

        self._callbacks[key] = pointer = _CALLBACK(guarded)
        return ctypes.cast(pointer, ctypes.c_void_p).value or 0

    def _flush_tlb(self) -> None:
        self.uc.ctl(unicorn.UC_CTL_TLB_FLUSH, unicorn.UC_CTL_IO_WRITE)

    def start_profile(self, image: Image) -> Counter[tuple[Stack, int]]:
        """Gives the samples so far, as does `end_profile`."""
        from harness.emulator import tracer  # compiled hooks that most runs never need

        if self._tracer is None:
            self._tracer = tracer.Tracer(image, self.edges, self.machine, self.memory.return_address, self._fail)
            self._switch_meter(tracer, self._tracer.address)
        self._profiles += 1
        return Counter(self._tracer.samples())

    @property
    def is_profiling(self) -> bool:
        return self._profiles > 0

    def end_profile(self) -> Counter[tuple[Stack, int]]:
        samples, self._profiles = self._tracer.samples(), self._profiles - 1
        if not self._profiles:
            self._tracer.close()
            self._tracer = None
            self._switch_meter(meter, self._data)
        return Counter(samples)

    def _switch_meter(self, hooks: Any, data: int) -> None:
        self._meter = hooks, data
        for handle in (self._block_hook, *self._code_hooks.values()):
            uclib.uc_hook_del(self.uc._uch, handle)
        self._hook_blocks()
        for first, last in self._code_hooks:
            self._hook_instructions(first, last)
        self.uc.ctl_flush_tb()

    def _hook_blocks(self) -> None:
        self._add_hook(unicorn.UC_HOOK_BLOCK, self._meter[0].on_block, self._block_hook, data=self._meter[1])

    def _fail(self, error: BaseException) -> None:
        self._error = error
        self.stop_here(-1)

    def forget_program(self) -> None:
        """Lay out the next call's buffers afresh, with whole guards."""
        self._program = None

    def _prepare(self, program: Program) -> None:
        self.memory.forget_writes()
        if program is not self._program:
            self._program = None
            self.memory.show(program.buffers)
            self.memory.never_undo(program.zeroed)
            machine, moves = self.machine, program.moves.ctypes.data
            machine["moves"], machine["moves_end"] = moves, moves + program.moves.nbytes
            machine["moves_varying"] = moves + program.moves_fixed * MOVE.itemsize
            machine["moves_after"] = moves + program.moves_before * MOVE.itemsize
            machine["input_bytes"], machine["result_bytes"] = program.plan.row_bytes, program.plan.result.itemsize
            machine["entry_sp"] = program.entry_sp
        self._flush_tlb()
        self._program = program

    def _learn(self, block: int) -> None:
        decode = self.isa.decoder(self.uc, block & 0xFFFF_FFFF)
        if self.edges.outdated():
            self.forget_code()
            return
        self.edges.learn(int(self.machine["previous"]), block, decode, self._hook_instructions)

    def forget_code(self) -> None:
        """Unicorn never notices that code has changed under its translation."""
        self.edges.clear()
        while self._code_hooks:
            uclib.uc_hook_del(self.uc._uch, self._code_hooks.popitem()[1])
        self.uc.ctl_flush_tb()

    def _hook_instructions(self, first: int, last: int) -> None:
        self._code_hooks[first, last] = handle = ctypes.c_size_t()
        self._add_hook(unicorn.UC_HOOK_CODE, self._meter[0].on_instruction, handle, first, last, self._meter[1])
        self.uc.ctl_remove_cache(first, last + 2)  # a new hook misses code that is translated already

    def _add_hook(
        self, kind: int, function: int, handle: Any = None, first: int = 1, last: int = 0, data: int = 0
    ) -> None:
        # The binding's own hook_add takes only Python functions.
        handle = ctypes.c_size_t() if handle is None else handle
        _check(uclib.uc_hook_add(self.uc._uch, ctypes.byref(handle), kind, function, data or self._data, first, last))


def _address(array: Any) -> int:
    """Four times as fast as `array.ctypes.data`. The array must be writable."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array))


def _check(status: int) -> None:
    if status != unicorn.UC_ERR_OK:
        raise HarnessError(f"Unicorn failed to set up: {unicorn.UcError(status)}")
