"""The cycle counter in a Cortex-M's DWT unit, as a witness against the counter of a port.

DWT counts the core's own clock, whatever the buses and the timers' prescalers do.
The registers are those that targets/cortex-m/mcu_cortex_m.h sets up on the device.
"""

import contextlib
from collections.abc import Iterator

from harness.board.session import Session
from harness.firmware.image import Image
from harness.isa.cores import core_named

CYCCNT = 0xE000_1004

_DEMCR = 0xE000_EDFC
_TRCENA = 1 << 24  # in DEMCR
_CTRL = 0xE000_1000
_CYCCNTENA = 1  # in CTRL
_LAR = 0xE000_1FB0  # a Cortex-M7 ignores writes to DWT until this has the key
_KEY = 0xC5AC_CE55


def may_have_dwt(image: Image) -> bool:
    """Whether the image is for a Cortex-M that can have the counter. Cortex-M0, M0+ and M23 cannot."""
    cpu = image.architecture.cpu()
    return image.traits.has_vector_table and (cpu is None or not core_named(cpu).is_baseline)


@contextlib.contextmanager
def dwt_running(session: Session) -> Iterator[None]:
    """Have the counter run inside the with block, if the core has one.

    Afterwards it is as it was, or firmware that forgets to start it would pass.
    """
    with _bit_set(session, _DEMCR, _TRCENA), _bit_set(session, _CTRL, _CYCCNTENA, lock=_LAR):
        yield


@contextlib.contextmanager
def _bit_set(session: Session, register: int, bit: int, lock: int | None = None) -> Iterator[None]:
    """Set a bit for the with block. If it does not take, give the key to the register `lock` and try again."""
    before = session.read_register(register)
    if before & bit:
        yield
        return
    session.write_register(register, before | bit)
    if lock and not session.read_register(register) & bit:
        session.write_register(lock, _KEY)
        session.write_register(register, before | bit)
    yield
    session.write_register(register, before)
