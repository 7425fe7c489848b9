"""Cores and their instruction sets: registers, decoding, and where basic blocks end.

`cores.py` lists the cores, and `memory.py` describes the chips around them. Each instruction set has a module
(`thumb.py`, `riscv.py`, `avr.py`) that fills in its `Traits`, and, if the emulator runs it, an `InstructionSet` whose
decoder gives `Instruction` records. `sets.py` finds those for a core. `trace.py` defines the record of a run that the
emulator writes and the checks read.
"""
