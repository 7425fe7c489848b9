"""The reference engine: Unicorn, with one compiled hook before every instruction.

`engine` sets Unicorn up from Python. All else here but `windows` is compiled, and reaches Unicorn through `c_api`.
`hand_over` starts and stops it. While it runs, `hooks` follows it from block to block, and has `instructions` guard and
charge each instruction. `records` notes what checks have asked to see, `extensions` runs the RISC-V instructions that
Unicorn lacks, and `devices` answers for the peripherals.
"""
