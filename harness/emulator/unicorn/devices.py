"""The compiled hooks that Unicorn calls for every access to a peripheral."""

from typing import Any

import numpy as np

from harness.emulator.unicorn import divider
from harness.native import NativeRecord, at, call, hook

_read_divider = divider.on_read.external
_write_divider = divider.on_write.external


class Devices(NativeRecord):
    """All that the hooks work with. It starts as `divider.Onward` does."""

    machine: int
    read: int  # the C functions by which Python serves an access
    write: int
    has_divider: int


@hook("int64(int64, int64, uint32, int64)")
def on_read(uc: int, offset: int, size: int, data: int) -> Any:
    devices = at(data, Devices)
    if devices.has_divider:
        return _read_divider(uc, offset, size, data)
    return call(devices.read, (uc, offset, np.int64(size), np.int64(0)))


@hook("void(int64, int64, uint32, int64, int64)")
def on_write(uc: int, offset: int, size: int, value: int, data: int) -> None:
    devices = at(data, Devices)
    if devices.has_divider:
        _write_divider(uc, offset, size, value, data)
    else:
        call(devices.write, (uc, offset, np.int64(size), value))
