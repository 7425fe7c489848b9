"""The terms of a price that depend on operands or on a branch predictor, compiled for the engines.

Each rule is a plain function in the module of its core or predictor, and Numba compiles it here.
"""

from harness.native import Hook, compiled
from harness.timing import cortex_m3, cortex_m7, hazard3, predictor
from harness.timing.model import OperandCost

predict = compiled(hazard3.predict)
step_predictor = compiled(predictor.step)

_divide_cycles = compiled(cortex_m3.divide_cycles)
_multiply_cycles = compiled(cortex_m3.multiply_cycles)
_m7_divide_cycles = compiled(cortex_m7.divide_cycles)
_sign_cycles = compiled(hazard3.sign_cycles)

# The most cycles that one term of each kind can come to. The translator's budget relies on these bounds.
MOST_BY_OPERANDS = 20
MOST_BY_PREDICTION = 31
MOST_UNALIGNED = 3


@Hook
def by_operands(rule: int, first: int, second: int) -> int:
    """Return what an instruction adds to its fixed cycles, given its `OperandCost` and two unsigned words."""
    if rule == OperandCost.SIGN_CORRECTION:
        return _sign_cycles(first)
    # The other rules give all of an instruction's cycles, of which one is fixed.
    if rule == OperandCost.UDIV or rule == OperandCost.SDIV:
        return int(_divide_cycles(rule == OperandCost.SDIV, first, second) - 1)
    if rule == OperandCost.M7_UDIV or rule == OperandCost.M7_SDIV:
        return _m7_divide_cycles(rule == OperandCost.M7_SDIV, first, second) - 1
    return _multiply_cycles(rule, first, second) - 1
