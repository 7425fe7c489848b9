"""Compile loop.c into loops.json with arm-none-eabi-gcc, so that users of a probe need no compiler."""

import hashlib
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from elftools.elf.elffile import ELFFile

HERE = Path(__file__).parent
SOURCES = ["loop.c", "link.ld", "../agent/mcu_agent.c", "../agent/mcu_agent.h", "../cortex-m/mcu_cortex_m.h"]
VARIANTS = {
    "baseline": ["-mcpu=cortex-m0"],
    "mainline": ["-mcpu=cortex-m3"],
    "float": ["-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"],
}
# With these, every address in the code is a whole word.
FLAGS = ["-mthumb", "-Os", "-mword-relocations", "-mno-unaligned-access", "-ffreestanding", "-nostdlib"]
FLAGS += ["-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections,-e,mcu_probe_entry"]
SYMBOLS = ["probe_entry", "probe_mailbox", "agent_yardstick", "agent_spin", "agent_state", "agent_buffer"]
OTHER_ORIGIN = 0x1357_9BD8  # it changes every byte of an address


def sources_digest():
    """Return the hash by which a test tells whether loops.json is up to date."""
    return hashlib.sha256("".join((HERE / name).read_text() for name in SOURCES).encode()).hexdigest()


def linked(flags, origin):
    """Link the loop at an origin, and return the words of its code and the address of each symbol."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "loop.elf")
        command = ["arm-none-eabi-gcc", *flags, *FLAGS, f"-Wl,--defsym=ORIGIN_OF_LOOP={origin}", "-Tlink.ld"]
        subprocess.run([*command, "-I../agent", "loop.c", "-lgcc", "-o", output], cwd=HERE, check=True)
        with output.open("rb") as file:
            elf = ELFFile(file)
            table = elf.get_section_by_name(".symtab")
            symbols = {name: table.get_symbol_by_name(f"mcu_{name}")[0]["st_value"] for name in SYMBOLS}
            return np.frombuffer(elf.get_section_by_name(".text").data(), "<u4"), symbols


def variant(flags):
    """Return one entry of loops.json. The words that hold addresses are those that differ at another origin."""
    words, symbols = linked(flags, 0)
    moved = linked(flags, OTHER_ORIGIN)[0] - words
    assert set(moved.tolist()) == {0, OTHER_ORIGIN}
    return {"symbols": symbols, "pointers": np.flatnonzero(moved).tolist(), "code": words.tobytes().hex()}


if __name__ == "__main__":
    loops = {"sources": sources_digest()} | {name: variant(flags) for name, flags in VARIANTS.items()}
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in loops.items())
    (HERE / "loops.json").write_text(f"{{\n{lines}\n}}\n")
