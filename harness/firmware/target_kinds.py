"""The kinds of target. In a name BOARD@WHERE, such as `microbit@qemu`, the WHERE chooses one from the table here."""

from dataclasses import dataclass

DEFAULT_WHERE = "emulator"


@dataclass(frozen=True)
class TargetKind:
    """One way to run firmware. Code is named by its import path, so that only the kind in use is ever imported."""

    target_class: str = "harness.board.board:Board"
    has_line: bool = True  # the host reaches it over a serial line or a probe, so its image is built for a board
    simulator: str | None = None  # a function that gives the `Launch` of a stand-in, which is a simulated board
    is_attached: bool = False  # a physical board, which only one run may hold at a time


TARGET_KINDS = {
    "emulator": TargetKind("harness.emulator.emulator:Emulator", has_line=False),
    "virtual": TargetKind(simulator="harness.board.simulators:virtual"),
    "qemu": TargetKind(simulator="harness.board.simulators:qemu"),
    "simavr": TargetKind(simulator="harness.board.simulators:simavr"),
}
_ATTACHED = TargetKind(is_attached=True)


def kind_at(where: str | None) -> TargetKind:
    """Return the kind of target that a WHERE names. One not in the table is a serial port, a probe's URL or "bench"."""
    return TARGET_KINDS.get(str(where), _ATTACHED)
