"""The entry point of the mcu-harness command."""

import os
import sys
from collections.abc import Sequence

from harness.cli.parser import parse
from harness.errors import HarnessError


def main(words: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own.

    Return the exit status: 0 for success, 1 if the firmware has failed, and 2 if the command could not do its work.
    """
    asked = parse(words)
    try:
        return int(asked.run(asked))
    except HarnessError as error:
        print(f"mcu-harness: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`; Python would report it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
