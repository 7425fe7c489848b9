"""MLPerf Tiny firmware as a model, through the text protocol of mlcommons/tiny (benchmark/api)."""

import re
import secrets

import numpy as np

from harness.board.console import Console
from harness.board.port import LATENCY_SECONDS
from harness.calling.values import Array, Input, Output
from harness.errors import HarnessError
from harness.target.device import Costs, Device
from harness.target.model import Model
from harness.target.results import Results

_BYTES_PER_COMMAND = 31  # as the official runner sends; the device drops all past 80 characters
_CHARACTERS_PER_BYTE = 2.5  # two digits, and a share of the command and its reply
_COMPLAINT = re.compile(r"^(e-\[.*|Supplied buffer size.*|Input db has.*|.*Invoke failed.*)", re.MULTILINE)


class MLPerfTiny(Model):
    """MLPerf Tiny firmware behind a console. `input` is what its buffer takes, and it gives `outputs` values."""

    def __init__(self, console: Console, input: Input, outputs: int, *, timeout: float = 30) -> None:
        self._console = console
        self._timeout = timeout
        self._synchronise()
        named = re.search(r"m-model-\[(\w+)\]", self._command("profile"))
        per_byte = console.port.seconds_for(_CHARACTERS_PER_BYTE) + LATENCY_SECONDS / _BYTES_PER_COMMAND
        costs = Costs(per_cycle=0, per_byte=per_byte, per_run=0.05)
        device = Device("MLPerf Tiny firmware", console.name, "unknown, as MLPerf Tiny reports none", set(), costs)
        super().__init__(
            device, named[1] if named else "model", {"input": input}, {"results": Output(np.float32, outputs)}
        )

    def predict_rows(self, batches: tuple[Array, ...], stream: bool, started: None) -> Results:
        outputs = np.array([self._infer(row.tobytes()) for row in batches[0]], np.float32)
        nothing = np.zeros(len(outputs), np.int32)
        return Results([outputs], None, None, None, nothing, nothing, self.target.cycle_source)

    def _infer(self, data: bytes) -> list[float]:
        # Data without a good `db load` before it, or after `m-load-done`, would overrun the device's buffer.
        self._command(f"db load {len(data)}", f"m-[Expecting {len(data)} bytes]")
        for start in range(0, len(data), _BYTES_PER_COMMAND):
            end = start + _BYTES_PER_COMMAND
            says_done = "m-load-done" in self._command(f"db {data[start:end].hex()}")
            if says_done != (end >= len(data)):
                raise HarnessError(
                    f"{self._console.name} counted other than the {len(data):,} bytes sent; check the line"
                )
        reply = self._command("infer 1 0", "m-results-[")
        texts = reply.partition("m-results-[")[2].partition("]")[0].removesuffix(",").split(",")
        if len(texts) != self.outputs[0].size or not all(re.fullmatch(r"-?\d+(\.\d+)?", text) for text in texts):
            raise HarnessError(f"expected {self.outputs[0].size} numbers from {self._console.name}, got {texts!r:.200}")
        return list(map(float, texts))

    def _synchronise(self) -> None:
        """Wait until start-up ends, as commands are dropped until then.

        The firmware echoes an unknown command, so a random one tells its reply from any other.
        """
        for _ in range(max(int(self._timeout), 1)):
            word = secrets.token_hex(4)
            self._console.write(f"{word}%")
            try:
                self._console.expect(rf"(?s){word}.*?m-ready", 1)
                return
            except HarnessError as error:
                silence = error
        raise HarnessError(f"no MLPerf Tiny firmware answers; check the image and the baud rate. {silence}")

    def _command(self, command: str, wanted: str = "") -> str:
        """Send a command, and return its reply, which must hold `wanted` and no complaint."""
        self._console.write(f"{command}%")
        reply = self._console.expect(r"(?s)\A.*?m-ready", self._timeout)[0]
        complaint = _COMPLAINT.search(reply)
        if complaint or wanted not in reply:
            said = complaint[0] if complaint else reply
            advice = "so its results are stale" if "Invoke failed" in said else "so check the Input's size"
            raise HarnessError(f"{self._console.name} answered {command[:20]!r} with {said.strip()!r:.200}, {advice}")
        return reply
