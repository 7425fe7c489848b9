"""What one kind of target can do and another cannot. Code asks for one of these, and never for the target's kind."""

import enum


class Capability(enum.StrEnum):
    """One thing that a target can do. A target lists its own in `has`, and `mcu_needs` takes their names."""

    CYCLES = enum.auto()  # counts the cycles of each call
    INSTRUCTIONS = enum.auto()  # counts its instructions
    LAYERS = enum.auto()  # shows the outputs and counts of the calls that a prediction makes
    PROFILES = enum.auto()  # shows where the cycles go, and which lines have run
    TRACES = enum.auto()  # records every instruction itself, with no emulator beside it
    STACK_PER_ROW = enum.auto()  # measures the stack of each row, where a board gives one figure for many rows
    MOVABLE_BUFFERS = enum.auto()  # gives a buffer another address when a rerun keeps its contents
    EXACT_REPEATS = enum.auto()  # gives the same counts whenever it repeats a row from the same state
    NO_LATENCY = enum.auto()  # runs on the host, so a row or a read of memory needs no round trip
    EMULATOR = enum.auto()  # for `mcu_needs` alone: it has all of the above but cycles, and stubs and interrupts too
