"""A quicker `fetch_memo.read`, which is compiled into each unit that loads from flash through a data cache.

The model's own loop over a set's ways takes up to half of a prediction's time. Here the number of ways is a constant,
so that loop is unrolled. An access that lies in two lines goes to the model, as do all once the firmware has set the
cache up differently.
"""

from functools import lru_cache

from harness.emulator.llvm.frame import Frame
from harness.emulator.llvm.ir import FunctionBody, Value
from harness.isa.cores import Core
from harness.native import offset_of
from harness.timing import fetch_memo
from harness.timing.caches import Caches, CacheTags, caches_of
from harness.timing.fetch_memo import Memo

_NAME = "read_cached"
_MOST_WAYS = 32  # to unroll


def read(frame: Frame, address: Value, nbytes: int) -> Value:
    """Load from flash, and return the cycles that this waits."""
    code = frame.code
    arguments = (frame.memo, address.zero_extend(64), code.constant(nbytes, "i64"))
    definition = _definition(frame.core)
    if not definition:
        return frame.call(fetch_memo.read, *arguments)
    code.declarations |= definition
    return code.emit_always("i64", f"call i64 @{_NAME}({', '.join(map(str, arguments))})")


@lru_cache(maxsize=16)
def _definition(core: Core) -> frozenset[str]:
    """Return the function and the declarations that it needs, or nothing if the core has no cache to unroll."""
    caches, _ = caches_of(core)
    if not 0 < caches.data.ways <= _MOST_WAYS:
        return frozenset()
    code = FunctionBody()
    _emit_body(code, caches.data.ways, caches.line_bits)
    function = f"define internal i64 @{_NAME}(i64 %memo, i64 %address, i64 %nbytes) nounwind {{\n{code.text()}\n}}"
    return frozenset({function, *code.declarations})


def _emit_body(code: FunctionBody, ways: int, line_bits: int) -> None:
    """Emit the same steps as `caches.read_flash` takes for one line."""
    memo, address, nbytes = (Value(code, name, "i64") for name in ("%memo", "%address", "%nbytes"))

    def pointer(*fields: object) -> str:
        return code.at(memo.as_pointer(), sum(map(offset_of, fields)))

    def load(*fields: object) -> Value:
        return code.load("i64", pointer(Memo.caches, *fields))

    line = address >> line_bits
    lies_in_two = (address + nbytes - 1) >> line_bits != line
    code.rarely(lies_in_two | (load(Caches.data, CacheTags.ways) != ways), "%model")
    code.store(line, pointer(Memo.data_line))

    set_number = line & load(Caches.data, CacheTags.set_mask)
    tags = (load(Caches.data, CacheTags.tags) + set_number * (4 * ways)).as_pointer()
    tag = (line + 1).bits(0, 32)
    moved = tag
    for way in range(ways):
        older = code.load("i32", code.at(tags, 4 * way))
        code.store(moved, code.at(tags, 4 * way))
        code.branch(older == tag, "%hit", f"%after{way}")
        code.start(f"%after{way}")
        moved = older

    saving = (line == load(Caches.next_line)).choose(load(Caches.burst_saving), 0)
    code.store(line + 1, pointer(Memo.caches, Caches.next_line))
    code.give_back(load(Caches.wait_states) + load(Caches.refill_cycles) - saving)

    code.start("%hit")
    code.give_back(code.constant(0, "i64"))

    code.start("%model")
    code.give_back(code.call("i64", fetch_memo.read.name, memo, address, nbytes, attributes="nounwind"))
