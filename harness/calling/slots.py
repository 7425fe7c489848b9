"""What a calling convention needs to know of a value, and the homes that it gives one."""

from typing import NamedTuple

Location = str | int  # a register's name, or an offset from the stack pointer
Locations = tuple[Location, ...]  # low word first


class Slot(NamedTuple):
    size: int
    alignment: int
    float_bytes: int = 0  # 4 or 8 if it is made of floats or doubles alone
    is_struct: bool = False
    by_reference: bool = False  # what is passed is the address of a copy
