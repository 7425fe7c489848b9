"""What is particular to an AVR image."""

from harness.errors import HarnessError
from harness.firmware.architecture import Architecture
from harness.isa import avr
from harness.isa.cores import Core


class AvrArchitecture(Architecture):
    """An image from avr-gcc, which runs only on a board or in simavr."""

    traits = avr.TRAITS
    abi = "avr"
    memory_end = 0x81_0000  # avr-gcc puts the EEPROM and the fuses from here on

    def core(self) -> Core:
        raise HarnessError(f"{self._path} is built for AVR, which the emulator cannot run; use BOARD@simavr or a board")
