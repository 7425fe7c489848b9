"""The cores that images are built for, named as GCC's `-mcpu` names them."""

from dataclasses import dataclass

from harness.errors import HarnessError


@dataclass(frozen=True)
class Core:
    name: str
    family: str  # the name without its options
    fpu: bool = False
    multiply_cycles: int = 1

    @property
    def is_modelled(self) -> bool:
        """If not, only its instructions are counted."""
        return True

    @property
    def cycle_source(self) -> str:
        return f"modelled for {self.name} at zero wait states"


CORES = {
    core.name: core
    for core in [
        Core("cortex-m0", "cortex-m0"),
        Core("cortex-m0.small-multiply", "cortex-m0", multiply_cycles=32),
        Core("cortex-m0plus", "cortex-m0plus"),
        Core("cortex-m0plus.small-multiply", "cortex-m0plus", multiply_cycles=32),
        Core("cortex-m3", "cortex-m3"),
        Core("cortex-m4", "cortex-m4", fpu=True),
        Core("cortex-m4+nofp", "cortex-m4"),
    ]
}
_SPELLINGS = {"cortex-m0+": "cortex-m0plus", "cortex-m4f": "cortex-m4"}


def core_named(name: str) -> Core:
    key = str(name).lower()
    core = CORES.get(_SPELLINGS.get(key, key))
    if core is None:
        raise HarnessError(f"no cycle model for a core named {name!r}; choose one of {', '.join(CORES)}")
    return core
