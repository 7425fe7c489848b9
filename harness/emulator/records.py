"""The records that Python and the compiled hooks share."""

import enum

import numpy as np

PAGE_BITS = 10  # of the page table. It is Unicorn's page size on Cortex-M; on RISC-V, four go together
PAGE = 1 << PAGE_BITS

# The low bits of a page table entry. The rest is the page's offset in the arena.
READ, WRITE, EXECUTE, TAIL, DEVICE = 1, 2, 4, 8, 16
TAILS = 0x8000_0000  # Unicorn sees the arena twice: as memory at 0, and as a device here

# System control block (Armv7-M Architecture Reference Manual, DDI 0403E, B3.2.2).
SCB_PAGE, CCR, CPACR = 0xE000_EC00, 0xE000_ED14, 0xE000_ED88
UNALIGN_TRP, DIV_0_TRP, FPU_ACCESS = 1 << 3, 1 << 4, 0xF << 20

# These stand for the previous block: at the start of a run, for a code hook's probes, and after the table is cleared.
# A block's negative stands for it in a code hook's probes that only that block has.
NOWHERE, HOOKED, FORGOTTEN = 0, -1, -2


class Stopped(Exception):
    """A run ended early. Without a `cause`, the machine's `stop` tells it. Without a `site`, the last block did it."""

    def __init__(self, cause: str | None = None, site: int | None = None) -> None:
        self.cause = cause
        self.site = site


class Stop(enum.IntEnum):
    """Why the hooks stopped the engine."""

    NONE = 0
    DONE = enum.auto()
    PAUSE = enum.auto()
    NEW_EDGE = enum.auto()
    NEW_CODE = enum.auto()
    SERVE = enum.auto()
    # The rest are faults.
    HANG = enum.auto()
    STACK_OVERFLOW = enum.auto()
    STACK_UNALIGNED = enum.auto()
    STACK_UNBALANCED = enum.auto()
    UNALIGNED = enum.auto()
    DIVIDE_BY_ZERO = enum.auto()
    FPU_OFF = enum.auto()
    BAD_FETCH = enum.auto()
    BAD_READ = enum.auto()
    BAD_WRITE = enum.auto()
    BAD_TAIL = enum.auto()
    UNDERRUN = enum.auto()


class Check(enum.IntEnum):
    """What a probe does. Its operand is first + (second << shift) + offset, where first and second are registers."""

    STACK = 0  # the operand is a new stack pointer
    ALIGNED = enum.auto()  # the operand is an address, and `value` the bits that must be clear
    NEXT_ROW = enum.auto()
    FPU_ON = enum.auto()
    CYCLES = enum.auto()  # add `value`
    OPERAND_CYCLES = enum.auto()  # `value` is a timing.instruction.OperandCost, which counts if `offset` is 1
    CONDITION_CYCLES = enum.auto()  # add `offset` if bit NZCV of `value` is set
    SAME_CODE = enum.auto()  # `shift` bytes at host address `offset` still equal those at `value`
    YIELD = enum.auto()  # Unicorn is about to call a YIELD invalid, with PC at `value`
    SERVE = enum.auto()  # stop, so that Python runs the instruction
    PREDICT = (
        enum.auto()
    )  # `value` has a hazard3.Outcome for each level; a loop's branch is at `site`, taken if `offset`
    FLASH_CYCLES = enum.auto()  # add `value` if the operand is an address in flash
    READ = enum.auto()  # the operand is an address, perhaps in flash, and `value` a number of bytes
    # These come last on an edge, and `site` is a place in flash.
    FETCH = enum.auto()  # of `shift` bytes, `offset` cycles before the edge ends; `value` is 1 after a jump


class Action(enum.IntEnum):
    """What a move does before or after each row. `home` is a register or a host address."""

    SET_REGISTER = 0  # to `value`
    SET_WORD = enum.auto()
    LOAD_REGISTER = enum.auto()  # from offset `value` of the input row
    LOAD_MEMORY = enum.auto()
    ZERO = enum.auto()
    STORE_REGISTER = enum.auto()  # to offset `value` of the result
    STORE_MEMORY = enum.auto()
    CHECK_GUARD = enum.auto()  # of the buffer at address `value`


def record(names: str) -> np.dtype[np.void]:
    # One type throughout, since Numba turns mixed signed and unsigned arithmetic into floating point.
    return np.dtype([(name, np.int64) for name in names.split()], align=True)


# The way from one block into the next, each as address | size << 32. It costs the branch and the block entered.
# `repeats` is -1 on a loop's way back if its FLASH_CYCLES probes would find what they found on the way in, else 0.
EDGE = record("previous block cycles instructions probes probes_end count repeats")
PROBE = record("check site first second shift offset value")  # `site` is the instruction that it speaks for
MOVE = record("action home value size")
RESULT = np.dtype([("cycles", "i8"), ("instructions", "i8"), ("stack", "i4"), ("new_branches", "i4")], align=True)

MACHINE = record(
    "word address "  # scratch for register values, and the address of this record and so of that scratch
    "previous cycles instructions limit edges edge_mask flash_cycles "  # all that a plain block needs
    "pause_at max_cycles row_cycles row_instructions entry_sp lowest_sp stack_floor first_floor yield_at new_branches "
    "predicted level "  # the branch that Hazard3 would predict, and the state of its buffer
    "pc_id sp_id it_id page "  # see isa.py
    "stop site detail "  # a Stop, the instruction at fault, and an address or block that goes with it
    "accessor "  # the instruction that last reached for a peripheral
    "scene "  # a Unicorn context for the registers at a BAD_TAIL
    "row rows inputs input_bytes results result_bytes "
    "moves moves_varying moves_after moves_end row_context context "  # with a context, every row is undone
    "arena backup pages tails dirty written written_count guard scb "
    "flash"  # the address of a FLASH record, or 0 without wait states
)

FLASH = record(
    "wait_states line_bits prefetch cache_lines data_cache_lines queue_bytes "
    "line line_ahead flash_free "  # the line in the buffer, the one being prefetched, and when that read ends
    "data_waits "
    "next_word last_word bus_free "  # the words that the core may fetch, and when its last fetch ends
    "allowed cache data_cache"  # arrays: since when each of those words may be fetched, and the lines held
)


def edge_slot(previous: int, block: int, mask: int) -> int:
    """Where the search for an edge starts in the open-addressed table. Runs in Python and compiled."""
    return ((previous * 31 + block & 0x7FFF_FFFF) * 0x9E37_79B1 >> 16) & mask
