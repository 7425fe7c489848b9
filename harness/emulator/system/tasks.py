"""Find where a new task's stack ends, and what to call it: from the kernel's records, or else from its variable."""

from typing import NamedTuple

from harness.calling import variables
from harness.calling.expressions import Expressions
from harness.emulator.memory import Memory
from harness.emulator.system.arrays import Variables
from harness.emulator.system.state import Stack
from harness.errors import HarnessError
from harness.firmware.image import Image


class _Kernel(NamedTuple):
    """Where a kernel records its tasks, as C expressions."""

    variable: str  # an image that has it has this kernel
    running_task: str  # a pointer to the task's record
    stack_start: str  # this and the next are fields of that record
    task_name: str


_KERNELS = [
    _Kernel("pxCurrentTCB", "pxCurrentTCB", "pxStack", "pcTaskName"),  # FreeRTOS
    _Kernel("_kernel", "_kernel.cpus[0].current", "stack_info.start", "name"),  # Zephyr
    _Kernel("_tx_thread_current_ptr", "_tx_thread_current_ptr", "tx_thread_stack_start", "tx_thread_name"),  # ThreadX
    _Kernel("osRtxInfo", "osRtxInfo.thread.run.curr", "stack_mem", "name"),  # Keil RTX
]
_LONGEST_NAME = 32


def describe_stack(image: Image, memory: Memory, top: int, floor: int) -> Stack:
    """Return the running task's stack, which starts at `top` and ends at `floor` or above it."""
    lookup = Variables(image, memory)
    name = f"task at {top:#010x}"
    if holder := lookup.at(top - 1):
        name = holder.source_name
        floor = max(floor, holder.address)
    kernel = next((each for each in _KERNELS if image.address_of(each.variable) is not None), None)
    if kernel and image.has_debug:
        expressions = Expressions(image, memory.read_checked)
        start = _stack_start(expressions, kernel)
        if start and floor <= start < top:
            return Stack(_task_name(expressions, memory, kernel) or name, start, top, top)
    if holder and (array := lookup.innermost(holder, top - 1)):
        return Stack(array.name, array.address, top, top, is_exact=False)
    return Stack(name, floor, top, top, is_exact=False)


def _stack_start(expressions: Expressions, kernel: _Kernel) -> int | None:
    try:
        return int(variables.read(expressions, f"{kernel.running_task}->{kernel.stack_start}", None, None))
    except HarnessError:  # a kernel may be built without the field
        return None


def _task_name(expressions: Expressions, memory: Memory, kernel: _Kernel) -> str | None:
    try:
        address = expressions.pointer(f"{kernel.running_task}->{kernel.task_name}")[0]
    except HarnessError:
        return None
    name = memory.read(address, _LONGEST_NAME).partition(b"\0")[0].decode("ascii", "replace")
    return name if address and name.isprintable() else None
