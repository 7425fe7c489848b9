"""Assemble many short pieces of Thumb code into one image, as a build takes far longer than running one of them."""

import numpy as np

import harness


class Snippets:
    """An image with a function for each piece of code, whose instructions are separated by semicolons.

    It is assembled for Cortex-M4 whatever core runs it, and each function starts at a multiple of `alignment` bytes.
    """

    def __init__(self, compile_text, codes, alignment=4):
        self._names = {code: f"f{number}" for number, code in enumerate(dict.fromkeys(codes))}
        lines = [".syntax unified", ".thumb", ".text"]
        for code, name in self._names.items():
            lines += [f".balign {alignment}", f".global {name}", f".type {name}, %function", f"{name}:"]
            lines += [*code.split(";"), ".ltorg"]
        self._image = compile_text("\n".join([*lines, ""]), file="f.S")
        self._emulators = {}

    def emulator(self, core):
        """Return the one emulator in which this core runs all the pieces."""
        if core not in self._emulators:
            self._emulators[core] = harness.Emulator(self._image, core=core)
        return self._emulators[core]

    def cycles(self, code, core, *arguments):
        """Return the cycles of one call. Without arguments, r0 points to four words of zeros."""
        arguments = arguments or [np.zeros(4, np.int32)]
        return self.emulator(core).call(self._names[code], *arguments).cycles


def translate_all(mcu):
    """Have the translator compile all code that has run in an emulator."""
    mcu._chip.cpu.translator.translate(everything=True)
