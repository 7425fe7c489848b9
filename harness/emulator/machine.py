"""The records that Python, the compiled driver and both engines share. docs/design.md defines the terms.

A field that is said to be a record or an array holds its host address, and 0 stands for none.
"""

import ctypes
import enum

from harness.native import NativeRecord, compiled

NEVER = 1 << 62  # as a count of cycles


class Stop(enum.IntEnum):
    """Why the driver has returned to Python."""

    NONE = 0
    DONE = enum.auto()  # the last row has returned
    PAUSE = enum.auto()  # Python gets a turn, to see Ctrl-C and to translate hot code
    NEW_EDGE = enum.auto()
    NEW_CODE = enum.auto()  # the next block lies in RAM, and its bytes have changed
    LIMIT = enum.auto()  # the next edge would take the cycles past `Meter.limit`
    BREAKPOINT = enum.auto()
    SERVE = enum.auto()  # the next instruction is run in Python
    HELD = enum.auto()  # a debugger wants it to; see hold.py
    NEW_STACK = enum.auto()  # an MSR has replaced the stack pointer
    ERROR = enum.auto()  # a callback has raised an exception
    # The rest are faults.
    STACK_OVERFLOW = enum.auto()  # the detail is the stack pointer, as for the next one
    STACK_UNALIGNED = enum.auto()
    STACK_UNBALANCED = enum.auto()
    NOT_KEPT = enum.auto()  # the detail is the register that a prediction has left changed
    CONST_CHANGED = enum.auto()  # the detail is the buffer's address
    UNALIGNED = enum.auto()
    DIVIDE_BY_ZERO = enum.auto()
    FPU_OFF = enum.auto()
    BAD_READ = enum.auto()  # the detail is the address, as for the next two
    BAD_WRITE = enum.auto()
    NO_THUMB = enum.auto()
    BARRED = enum.auto()  # the detail is the address, with the access or BY_DMA above its 32 bits
    REFUSED = enum.auto()  # Unicorn cannot run the instruction


class Stopped(Exception):
    """A run has ended in a fault. Without a `cause`, the machine's `stop` tells it.

    `site` is the address of the instruction at fault. If that is None, it is the one that ran last.
    """

    def __init__(self, cause: str | None = None, site: int | None = None) -> None:
        self.cause = cause
        self.site = site


class Hung(Stopped):
    """The fault is that the firmware would never return."""


class Held(Exception):
    """The machine has stopped before an instruction for a debugger, and can run on."""


class Spinning(Hung):
    """The next instruction branches to itself, which is a hang unless an interrupt ends it."""


class Barred(enum.IntEnum):
    """The accesses that a bar forbids. A *bar* is a range of addresses that the MPU protects or that DMA writes.

    These values are for privileged code. Shifted by UNPRIVILEGED_SHIFT, they are for unprivileged code.
    """

    READ = 1
    WRITE = 2
    EXECUTE = 4


UNPRIVILEGED_SHIFT = 3
BY_DMA = 64  # marks a bar that is not the MPU's


class Runner(enum.IntEnum):
    """Who runs an instruction. Unicorn is kept from all that would give it a state beyond the register file."""

    UNICORN = 0
    NOBODY = enum.auto()  # it does nothing but take time
    READ_SPECIAL = enum.auto()  # these four are in special.py
    WRITE_SPECIAL = enum.auto()
    CHANGE_MASKS = enum.auto()
    WRITE_FPSCR = enum.auto()
    PYTHON = enum.auto()


class Repair(enum.IntEnum):
    """The instructions that Unicorn runs differently from the architecture."""

    NONE = 0
    SMLAD = enum.auto()  # it sets Q if the sum of the two products overflows, even where the addend brings that back
    FIXED_TO_FLOAT = enum.auto()  # it rounds as FPSCR says, and a core always rounds to nearest


class Step(NativeRecord):
    """One instruction of a block, as the reference engine needs it. A step of size 0 follows a block's last."""

    address: int
    size: int  # in bytes
    remaining: int  # the instructions from it to its block's end
    has_work: int  # the hook has more to do than to note that it runs
    counter: int  # inside an IT block, the bytes from `Meter.executions` to its count; otherwise 0
    # The driver looks at these.
    leaves: int  # Unicorn must hand over before it
    halts: int  # it has a breakpoint
    runner: int  # a Runner
    word: int  # its encoding
    writable: int  # the bits of the special register that it may change on this core
    runs_on: int  # see Instruction.runs_on
    it_state: int  # the ITSTATE with which Unicorn can start at it
    # Its access to memory, of `nbytes` at base + (index << shift) + offset. A register of -1 is none.
    nbytes: int
    base: int
    index: int
    shift: int
    offset: int
    writes: int
    alignment: int  # the address bits that must be clear
    trapped_alignment: int  # the same, while CCR.UNALIGN_TRP is set
    # Its terms: see prices.InstructionTerms.
    if_executed: int
    by_operands: int
    reads_flash: int
    reaches_ram: int
    unaligned: int
    was_unaligned: int  # it has paid that term, so the translator should expect it to again
    first: int  # the registers of its first two operands
    second: int
    # For an instruction that Unicorn lacks: its BitOperation, and what that needs beside the fields above.
    operation: int
    result: int
    second_result: int
    constant: int  # the second operand if `second` is -1, or what is added to the base
    # Its other checks.
    divides: int
    is_float: int
    lowers_stack: int
    branches_on: int  # like `runs_on`, for a branch that may be taken although it arrives at the block's end
    repair: int  # a Repair
    traced: int  # a byte for each of `trace.traced_places`, lowest first, which is the place plus one
    traced_in: int  # the `traced_rows` of its last entry in a trace
    times_traced: int  # in that row


class Exit(NativeRecord):
    """Where the machine is after a unit has returned in a certain way. The fields are those of Position."""

    pc: int  # -1 if the unit has stored it
    block: int
    step: int
    taken: int


class UnitEntry(NativeRecord):
    """The way into the unit that runs a block."""

    function: int  # the unit's code, or 0 while the block has none
    number: int  # tells the unit at which block to start
    mode: int  # the unit is valid only in this one
    margin: int  # the most cycles that the unit can run past its budget
    first_slot: int  # of the unit's counters in `Meter.counts`
    first_hint: int  # of its hints in `Bus.hints`
    exits: int  # array of Exit, by the number that the unit returns


class BlockRecord(NativeRecord):
    """A basic block, as compiled code needs it. Python's side of it is `code.KnownBlock`."""

    end: int  # the address after it
    steps: int  # array of Step; none for the block that calls return to
    edges: int  # open-addressed hash table of the EdgeRecords that leave it
    edge_mask: int  # the table's length, less one
    code: int  # for a block in RAM, a copy of its bytes as they were decoded
    host: int  # where those bytes lie in the arena
    nbytes: int
    mode: int  # the one in which the driver last entered it, or -1
    handovers: int  # how often Unicorn was started at it
    entry: UnitEntry


class EdgeRecord(NativeRecord):
    """An edge and its price. The terms are those of prices.Price."""

    key: int  # the address entered, plus 1 if a branch was taken
    block: int  # the BlockRecord entered; none in an empty slot of the table
    slot: int  # of its counter
    cycles: int
    instructions: int
    by_address: int  # array of pairs: a register, and the cycles to add if it points into flash
    by_address_count: int
    outcomes: int  # with the next two, its prediction; `branch` is 0 if it has none
    branch: int
    taken: int
    guess_slot: int  # its predictor.GuessTerm; the rule is 0 if it has none
    guess_rule: int
    fetches: int  # its table from `fetch_memo.edge_table`


class Position(NativeRecord):
    """Where the core is: between two blocks with the edge still to pay, or at a step of a block that is paid for."""

    pc: int  # the next instruction
    block: int  # the BlockRecord that was entered last
    step: int  # the next Step of it; none between blocks
    taken: int  # the block has ended in a branch that was taken, even if that leads to the next address
    passing: int  # a breakpoint at `pc` has been served
    running: int  # the Step that started last in the reference engine


class Meter(NativeRecord):
    """What is counted, and the limits on it. Times are counts of cycles since the machine was made."""

    cycles: int
    instructions: int
    limit: int  # no edge is entered that would end after this; -1 brings the next block's start to Python
    deadline: int  # when the next interrupt is due
    max_cycles: int  # that one row may take
    pause_at: int  # when Python next gets a turn
    lowest_sp: int  # in this row
    stack_floor: int  # the lowest address that the stack may reach
    counts: int  # array of how often each edge has run, by slot
    executions: int  # array of how often each instruction inside an IT block was not skipped; see `Step.counter`
    owners: int  # array that gives, for each slot, the first slot of the same edge
    seen: int  # array of flags, by an edge's first slot: it has run in this search; none outside a search
    unseen: int  # array of the units' slots whose edges may not have been seen, and its length
    unseen_count: int
    new_branches: int  # edges that this row was the first to take
    predicted: int  # with the next field, the state of Hazard3's predictor
    level: int
    guesses: int  # array of the states of predictor.py; none unless the core has that predictor
    wait_states: int  # the fetch_memo.Memo; none at zero wait states
    fetch_base: int  # see `fetch_memo.advance`
    fetch_hint: int  # the Hint in which the reference engine gets its answers
    profile: int  # the ProfileTable, while a profile is open


class StoreRecord(NativeRecord):
    """One store to RAM, as the reference engine lists it for overruns.py."""

    site: int  # the instruction's address
    address: int
    nbytes: int
    clock: int  # the meter's count of instructions
    path: int  # has a bit for each edge taken since the store before; many edges share each bit
    returns: int  # the count of indirect branches so far, so stores that have the same belong to one call


class Bus(NativeRecord):
    """The way to memory, and what is noted of the accesses to it."""

    tables: int  # the page tables of pages.py
    hints: int  # array in which units keep what they have looked up; it is cleared whenever a window shrinks
    arena: int  # the host address of its first byte
    backup_distance: int  # from a byte of the arena to what it held when the batch started
    opened: int  # array of the pages whose write windows are to be undone, and its length
    opened_count: int
    consts: int  # array of the const buffers, each as its address and size, and their number
    const_count: int
    const_site: int  # the last instruction of this row that wrote to one of them, or 0
    bars: int  # array of the ranges that may not be reached, each as its start, end and Barred accesses
    bar_count: int
    protected: int  # all the accesses that the MPU's bars forbid, and BY_DMA if there is any other bar
    device_address: int  # where the running instruction reaches for a peripheral
    stores: int  # where the reference engine writes its next StoreRecord
    stores_left: int  # the records that there is room for; 0 unless stores are being listed
    path: int  # these two go into the next record
    returns: int
    trace: int  # where the reference engine writes the next entry of a `trace.Trace`
    trace_left: int  # the entries that there is room for
    traced_row: int  # the row of the last entry
    traced_rows: int  # how many there have been, in all traces
    trace_repeats: int  # the most entries of one step in a row, or 0 for no limit
    uncleared_distance: int  # from a byte of RAM to its flag in `Uncleared.flags`; 0 unless those are being tracked
    uncleared_read: int  # see `Uncleared.first_read`


class BatchRecord(NativeRecord):
    """The rows that are running. See rows.py."""

    row: int  # the number of the one that is running; -1 before the first
    rows: int  # how many there are
    inputs: int  # array of rows, and the size of one
    input_bytes: int
    results: int  # array of result records, and the size of one
    result_bytes: int
    moves: int  # array of Move: first those that are the same in every row
    moves_varying: int  # where those start that put in a row's data
    moves_after: int  # those that take the results
    moves_end: int
    function: int  # the guest address to call
    entry_sp: int  # the stack pointer at that call
    sp: int  # the stack pointer's place in the register file
    undoes: int  # every row starts from the same state
    kept: int  # array of masks of the bits in the register file that a row must leave as it found them
    first_registers: int  # the register file as the row found it
    first_floor: int  # the stack's floor and the time to the first interrupt, for rows that are undone
    first_deadline: int
    start_cycles: int  # the meter as the row started
    start_instructions: int


class ReferenceState(NativeRecord):
    """The reference engine's own state. See unicorn/hand_over.py."""

    uc: int  # Unicorn's handle
    ids: int  # array of Unicorn's 32-bit ids for the registers that are handed over
    homes: int  # array of the host address of each of them in the register file
    core_count: int  # the core registers, which come first in those arrays and are always handed over
    float_count: int  # the FPU's, which follow
    code_bit: int  # 1 for Thumb, and 0 for RISC-V
    word: int  # scratch for a register's value
    has_floats: int  # the FPU's registers are in Unicorn
    starting: int  # no instruction has run since Unicorn was started
    left: int  # the register file is up to date, and Unicorn is to stop
    unfinished: int  # the running Step has a check or a repair that is due after it
    saved: int  # what its repair needs
    leave_at: int  # cycles at which to give the driver a turn
    stay_until: int  # instructions before which no unit is entered
    left_at: int  # instructions when Unicorn last stopped
    work: int  # instructions that it has run, with more for each start
    review_at: int  # the work at which to pause for the translator


class Hold(NativeRecord):
    """Where a debugger wants the machine to stop. See hold.py."""

    active: int
    until: int  # the clock at which to stop
    points: int  # array of breakpoints and watchpoints, and their number
    point_count: int
    passes: int  # a point is noted, but is no reason to stop
    hit: int  # the number of the point that was met last, and the clock then
    hit_clock: int
    clock: int  # of the instruction that was looked at last


class Machine(NativeRecord):
    """All the state that compiled code reaches, from one host address."""

    registers: int  # the register file
    nowhere: int  # the BlockRecord from which calls and interrupts start
    translates: int  # units may be entered
    wakes_on_unmask: int  # an interrupt waits, so a change of the masks must reach Python
    stop: int  # a Stop
    site: int  # the instruction at fault, or -1 if the fault was found on return
    detail: int  # see Stop
    position: Position
    meter: Meter
    bus: Bus
    batch: BatchRecord
    reference: ReferenceState
    hold: Hold


STEP_BYTES = ctypes.sizeof(Step)
EDGE_BYTES = ctypes.sizeof(EdgeRecord)
EXIT_BYTES = ctypes.sizeof(Exit)
HINT_BYTES = 16  # of each item of `Bus.hints`


@compiled
def halt(machine: Machine, stop: int, site: int, detail: int) -> None:
    """Note why to stop, unless a reason is known already."""
    if not machine.stop:
        machine.stop = stop
        machine.site = site
        machine.detail = detail
