"""What a Pico SDK image needs of the RP2040 and the RP2350 beside their cores.

`blocks` models their peripherals, and `division` is Python's part in the RP2040's divider. `rom` is a boot ROM of our
own, whose float routines are in `floats`. `coprocessors` runs the RP2350's extra instructions.
"""
