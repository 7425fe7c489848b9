"""The agent's C: its size, and its frame parser under sanitizers."""

import random
import shutil
import struct
import subprocess
import zlib

import pytest
from cobs import cobs
from folders import SOURCES

from harness.firmware.boards import TARGETS

pytestmark = pytest.mark.quick

AGENT = TARGETS / "agent" / "mcu_agent.c"
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-I{AGENT.parent}"]


@pytest.mark.parametrize("cpu", [["-mcpu=cortex-m0"], ["-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]])
def test_size(gcc, tmp_path, cpu):
    subprocess.run([gcc, *STRICT, "-Os", "-mthumb", *cpu, "-c", AGENT, "-o", tmp_path / "agent.o"], check=True)
    text, data, bss = map(int, subprocess.check_output(["arm-none-eabi-size", tmp_path / "agent.o"]).split()[6:9])
    assert text + data < 2000
    assert data + bss - 2048 < 256


def frame(sequence, kind, to=0, source=0, size=0, data=b""):
    body = struct.pack("<IBBHIIH", sequence, kind, 0, 0, to, source, size) + data
    return b"\0" + cobs.encode(body + struct.pack("<I", zlib.crc32(body))) + b"\0"


def test_fuzzed_frames(tmp_path):
    if not shutil.which("gcc"):
        pytest.skip("needs Debian's gcc")
    program = tmp_path / "agent"
    port = SOURCES / "host_port.c"
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-no-pie", "-O1"]
    subprocess.run(["gcc", *STRICT, *sanitizers, AGENT, port, "-o", program], check=True)

    def replies(stream):
        done = subprocess.run([program], input=stream, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        bodies = [cobs.decode(part) for part in done.stdout.split(b"\0") if part]
        assert all(zlib.crc32(body[:-4]) == int.from_bytes(body[-4:], "little") for body in bodies)
        return [(int.from_bytes(body[:4], "little"), body[12:-4]) for body in bodies]

    _, _, frame_bytes, workspace, _, _ = struct.unpack("<BBHIII", replies(frame(1, 0))[0][1][:16])
    rng = random.Random(0)
    stream = [frame(1, 0)]
    expected = []
    for sequence in range(2, 6000):
        size = rng.choice([0, 1, 235, 236, 242, 254, 255, frame_bytes - 22, frame_bytes - 21, rng.randrange(3000)])
        data = rng.choice([rng.randbytes(size), bytes(size), b"\xff" * size])
        good = frame(sequence, 1, workspace, workspace, size, data)
        at = rng.randrange(2, len(good) - 2)
        flipped = good[:at] + bytes([good[at] ^ 1 << rng.randrange(8)]) + good[at + 1 :]
        damaged = [
            good[:at],
            good[:at] + good[at + 1 :],
            flipped,
            good[:-1] + good[1:],
            rng.randbytes(size),
            b"\xff" * size,
        ]
        stream += [b"\0" + rng.choice(damaged) + b"\7", good, rng.choice([b"", good])]
        if size <= frame_bytes - 22:
            expected.append((sequence, data))
    assert replies(b"".join(stream))[1:] == expected
