"""The cycle model. It prices instructions and the edges between basic blocks, and runs no firmware.

Each core's pipeline is a subclass of `model.Timing` in a module of its own, which the core's row in `isa.cores` names.
`prices.py` turns what that class says into the price of an edge: fixed cycles, plus terms that depend on the run.

The engines evaluate the terms with compiled code. `terms.py` has those that depend on operands and branch predictors.
`fetch_memo.py` is the way into the two models of slow memory, `wait_states.py` and `caches.py`.
"""

import pkgutil

from harness.isa.cores import Core
from harness.timing.model import Timing
from harness.timing.unmodelled import Unmodelled

# Added to the version of every core whose memory can wait. Raise it whenever the models of slow memory change a count.
_WAIT_STATES_REVISION = 2


def timing_for(core: Core) -> Timing:
    """Return the model of a core's pipeline."""
    if core.model is None:
        return Unmodelled(core)
    model: type[Timing] = pkgutil.resolve_name(f"{__name__}.{core.model}")
    return model(core)


def version_of(core: Core) -> int:
    """Return the version of a core's cycle model, or 0 if it has none. Counts of two versions cannot be compared."""
    version = timing_for(core).version
    if core.is_modelled and core.may_wait:
        version += _WAIT_STATES_REVISION
    return version
