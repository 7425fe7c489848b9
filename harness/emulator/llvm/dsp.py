"""What the instructions of Armv7E-M's DSP extension mean.

Source: the pseudocode of the Armv7-M Architecture Reference Manual (DDI 0403E), A7.7; pseudocode.py explains its names.
As there, results are worked out exactly in a wider signed type, and then cut or saturated. A lane is one of the bytes
or halfwords of a register.
"""

from harness.emulator.llvm.emitter import Emitter
from harness.emulator.llvm.ir import Value, joined
from harness.emulator.llvm.pseudocode import Meanings, operand, saturated, write_long
from harness.isa.instruction import RegisterOperand

means = Meanings()


def _lanes(value: Value, bits: int, signed: bool) -> list[Value]:
    """Return the bytes or halfwords of a word, lowest first, each extended to 32 bits."""
    return [value.bits(low, bits).extend(32, signed) for low in range(0, 32, bits)]


def _packed(lanes: list[Value]) -> Value:
    """Return the word that holds the low bits of these lanes."""
    return joined(*(lane.bits(0, 32 // len(lanes)) for lane in lanes))


def _half(value: Value, which: str) -> Value:
    """Return the halfword that `which` names, "b" for the bottom and "t" for the top, sign-extended."""
    bottom, top = _lanes(value, 16, signed=True)
    return top if which == "t" else bottom


def _write_noting_overflow(cpu: Emitter, d: RegisterOperand, exact: Value) -> None:
    cpu[d] = result = exact.bits(0, 32)
    cpu["Q"] = cpu["Q"] | (result.sign_extend(64) != exact)


@means("(s|q|sh|u|uq|uh)(add8|sub8|add16|sub16|asx|sax)")
def _parallel(
    cpu: Emitter, prefix: str, operation: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand
) -> None:
    signed = prefix[0] != "u"
    bits = 8 if operation.endswith("8") else 16
    xs = _lanes(cpu[n], bits, signed)
    ys = _lanes(cpu[m], bits, signed)
    if operation in ("asx", "sax"):  # these exchange the halves of m, and add in only one lane
        ys.reverse()
        adds = [operation == "sax", operation == "asx"]
    else:
        adds = [operation.startswith("add")] * len(xs)
    exact = [x + y if add else x - y for x, y, add in zip(xs, ys, adds, strict=True)]
    if prefix.endswith("q"):
        exact = [saturated(lane, bits, signed) for lane in exact]
    elif prefix.endswith("h"):
        exact = [lane.asr(1) for lane in exact]
    else:  # the plain forms set a GE flag for each byte
        for byte in range(4):
            lane = byte * 8 // bits
            threshold = 1 << bits if adds[lane] and not signed else 0
            cpu[f"GE{byte}"] = exact[lane].compare("sge", threshold)
    cpu[d] = _packed(exact)


@means("sel")
def _select_bytes(cpu: Emitter, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    cpu[d] = joined(*(cpu[f"GE{i}"].choose(cpu[n].bits(8 * i, 8), cpu[m].bits(8 * i, 8)) for i in range(4)))


@means("q(d?)(add|sub)")
def _saturating(
    cpu: Emitter, doubles: str, operation: str, d: RegisterOperand, m: RegisterOperand, n: RegisterOperand
) -> None:
    exact_addend = cpu[n].sign_extend(64) * (2 if doubles else 1)
    addend = saturated(exact_addend, 32, signed=True)
    exact = cpu[m].sign_extend(64) + (addend if operation == "add" else -addend)
    result = saturated(exact, 32, signed=True)
    cpu[d] = result.bits(0, 32)
    cpu["Q"] = cpu["Q"] | (addend != exact_addend) | (result != exact)


@means("([su])sat16")
def _saturate_halves(cpu: Emitter, sign: str, d: RegisterOperand, bits: int, n: RegisterOperand) -> None:
    cpu[d] = result = _packed([saturated(lane, bits, sign == "s") for lane in _lanes(cpu[n], 16, signed=True)])
    cpu["Q"] = cpu["Q"] | (result != cpu[n])


@means("pkh(bt|tb)")
def _pack_halves(cpu: Emitter, order: str, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand) -> None:
    bottom, top = (n, m) if order == "bt" else (m, n)
    cpu[d] = (operand(cpu, bottom) & 0xFFFF) | (operand(cpu, top) & 0xFFFF_0000)


@means("([su])xt(a?)b16")
def _extend_bytes(cpu: Emitter, sign: str, adds: str, d: RegisterOperand, *sources: RegisterOperand) -> None:
    lanes = _lanes(operand(cpu, sources[-1]), 8, sign == "s")[::2]
    if adds:
        lanes = [x + y for x, y in zip(_lanes(cpu[sources[0]], 16, signed=True), lanes, strict=True)]
    cpu[d] = _packed(lanes)


@means("usada?8")
def _sum_of_absolute_differences(
    cpu: Emitter, d: RegisterOperand, n: RegisterOperand, m: RegisterOperand, a: RegisterOperand | None = None
) -> None:
    pairs = zip(_lanes(cpu[n], 8, signed=False), _lanes(cpu[m], 8, signed=False), strict=True)
    cpu[d] = sum(((x - y).intrinsic("abs", flag="false") for x, y in pairs), operand(cpu, a or 0))


@means("umaal")
def _multiply_accumulate_twice(
    cpu: Emitter, low: RegisterOperand, high: RegisterOperand, n: RegisterOperand, m: RegisterOperand
) -> None:
    x, y, first, second = (cpu[register].zero_extend(64) for register in (n, m, low, high))
    write_long(cpu, low, high, x * y + first + second)


@means("sm(?:ul|la)([btw])([bt])")
def _multiply_halves(
    cpu: Emitter,
    x: str,
    y: str,
    d: RegisterOperand,
    n: RegisterOperand,
    m: RegisterOperand,
    a: RegisterOperand | None = None,
) -> None:
    if x == "w":
        product = (cpu[n].sign_extend(64) * _half(cpu[m], y).sign_extend(64)).asr(16)
    else:
        product = (_half(cpu[n], x) * _half(cpu[m], y)).sign_extend(64)
    if a is None:
        cpu[d] = product.bits(0, 32)
    else:
        _write_noting_overflow(cpu, d, product + cpu[a].sign_extend(64))


@means("smlal([bt])([bt])")
def _multiply_halves_long(
    cpu: Emitter, x: str, y: str, low: RegisterOperand, high: RegisterOperand, n: RegisterOperand, m: RegisterOperand
) -> None:
    product = _half(cpu[n], x) * _half(cpu[m], y)
    write_long(cpu, low, high, joined(cpu[low], cpu[high]) + product.sign_extend(64))


def _dual_product(cpu: Emitter, operation: str, swaps: str, n: RegisterOperand, m: RegisterOperand) -> Value:
    """Return the exact sum ("a") or difference ("s") of the products of the bottom and of the top halfwords."""
    xs = _lanes(cpu[n], 16, signed=True)
    ys = _lanes(cpu[m], 16, signed=True)
    if swaps:
        ys.reverse()
    bottom, top = (x.sign_extend(64) * y.sign_extend(64) for x, y in zip(xs, ys, strict=True))
    return bottom + top if operation == "a" else bottom - top


@means("sm[ul]([as])d(x?)")
def _dual(
    cpu: Emitter,
    operation: str,
    swaps: str,
    d: RegisterOperand,
    n: RegisterOperand,
    m: RegisterOperand,
    a: RegisterOperand | None = None,
) -> None:
    _write_noting_overflow(cpu, d, _dual_product(cpu, operation, swaps, n, m) + operand(cpu, a or 0).sign_extend(64))


@means("sml([as])ld(x?)")
def _dual_long(
    cpu: Emitter,
    operation: str,
    swaps: str,
    low: RegisterOperand,
    high: RegisterOperand,
    n: RegisterOperand,
    m: RegisterOperand,
) -> None:
    write_long(cpu, low, high, joined(cpu[low], cpu[high]) + _dual_product(cpu, operation, swaps, n, m))


@means("smm(ul|la|ls)(r?)")
def _most_significant_word(
    cpu: Emitter,
    operation: str,
    rounds: str,
    d: RegisterOperand,
    n: RegisterOperand,
    m: RegisterOperand,
    a: RegisterOperand | None = None,
) -> None:
    product = cpu[n].sign_extend(64) * cpu[m].sign_extend(64)
    exact = (operand(cpu, a or 0).zero_extend(64) << 32) + (-product if operation == "ls" else product)
    cpu[d] = (exact + (0x8000_0000 if rounds else 0)).bits(32, 32)
