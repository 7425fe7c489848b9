"""Where values go under the ILP32 ABI of RISC-V (riscv-elf-psabi-doc, "Integer Calling Convention")."""

from collections.abc import Sequence

import numpy as np

from harness.calling.slots import Locations, Slot


class Ilp32:
    word = np.dtype(np.uint32)
    registers = 8
    most_by_value = 8  # bytes; of anything larger, the caller passes the address of a copy

    def place(self, slots: Sequence[Slot]) -> tuple[list[Locations], int]:
        """The home of each argument, and the bytes of stack that they take."""
        places: list[Locations] = []
        used = stacked = 0
        for slot in slots:
            words = 1 if slot.by_reference else -(-slot.size // 4)
            registers = [f"a{number}" for number in range(used, min(used + words, self.registers))]
            if not registers and words == 2 and slot.alignment >= 8:
                stacked += -stacked % 8
            end = stacked + 4 * (words - len(registers))
            places.append((*registers, *range(stacked, end, 4)))
            used, stacked = used + words, end
        return places, stacked + -stacked % 16

    def place_result(self, slot: Slot) -> Locations | None:
        """None if it comes back in memory, whose address the caller passes first."""
        return None if slot.by_reference else self.place([slot])[0][0]
