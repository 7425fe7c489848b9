"""Copy the agent and the template of a port into a user's project."""

from pathlib import Path

from harness.errors import HarnessError
from harness.firmware.boards import TARGETS

# By kind of project, the template of its port and the header that this includes.
TEMPLATES = {
    "blank": ("blank.c", "cortex-m/mcu_cortex_m.h"),
    "stm32-hal": ("stm32-hal.c", "cortex-m/mcu_cortex_m.h"),
    "arduino": ("arduino.cpp", "avr/mcu_timer1.h"),
}
_PORTS = ("mcu_port.c", "mcu_port.cpp")


def install_agent(folder: Path, kind: str) -> list[str]:
    """Write the files that are missing, and return a line on what became of each. No file is overwritten."""
    template, header = TEMPLATES[kind]
    shared = [TARGETS / "agent" / "mcu_agent.c", TARGETS / "agent" / "mcu_agent.h", TARGETS / header]
    files = {folder / source.name: source for source in shared}
    try:
        others = [str(copy) for copy, source in files.items() if copy.exists() and not _is_same(copy, source)]
        if others:
            raise HarnessError(
                f"{' and '.join(others)} came from another release, or were edited; "
                "to get this release's, delete them and run this again"
            )
        ports = [folder / name for name in _PORTS if (folder / name).exists()]
        port = ports[0] if ports else folder / f"mcu_port{Path(template).suffix}"
        files[port] = TARGETS / "templates" / template
        folder.mkdir(parents=True, exist_ok=True)
        lines = []
        for copy, source in files.items():
            if copy.exists():
                lines.append(f"Kept {copy}")
            else:
                copy.write_bytes(source.read_bytes())
                lines.append(f"Wrote {copy}")
    except OSError as error:
        raise HarnessError(f"cannot write to {folder}: {error.strerror}; name a folder of your project") from None
    return lines


def _is_same(copy: Path, source: Path) -> bool:
    return copy.read_bytes().splitlines() == source.read_bytes().splitlines()  # Git may have changed the line ends
