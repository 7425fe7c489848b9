"""The translator: it compiles hot firmware code for the host, with its cycles and guards built in.

A unit is one host function that runs a region of basic blocks. `translator.py` decides when to compile, `regions.py`
which blocks go together, and `installer.py` lets a machine use the units, which `cache.py` keeps from run to run.

`unit.py` writes a unit's LLVM IR with the tools of `ir.py`, and `compiler.py` compiles it. `frame.py` has the
function's variables and its way out. `emitter.py` writes each block, with the guards of `guards.py`, and `edges.py` the
way from one to the next. `waits.py` and `data_cache.py` pay for slow memory, and `laps.py` speeds up tight loops.

What each Arm instruction does is written in `thumb.py`, `dsp.py` and `fpu.py`, which share `pseudocode.py`. RISC-V's
instructions are in `riscv.py`.
"""
