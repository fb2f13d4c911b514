"""What the soak of publications publishes, who does, and who follows."""

import contextlib
import json
import os
import subprocess
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

import gradkv

JOB = "soak"
LARGE = 1_000_003  # pages on every lane
PERIOD = 100  # steps between two changes of one of its elements
PAUSE_S = 0.05
PASSING = (gradkv.LostError, gradkv.TimedOutError, gradkv.BusyError)


def noise(count: int, step: int, period: int) -> NDArray[np.uint32]:
    """Each element changes once in `period` steps, at a step of its own."""
    place = np.arange(count, dtype=np.uint32) * np.uint32(2654435761)
    bits = (place ^ ((place >> 8) + np.uint32(step)) // np.uint32(period)) * np.uint32(2246822519)
    return (bits ^ bits >> 15).astype(np.uint32)


def tensors_of(step: int) -> dict[str, NDArray[Any]]:
    tensors: dict[str, NDArray[Any]] = {
        "sparse": noise(LARGE, step, PERIOD).astype(np.uint16).view(np.float16),
        "dense": noise(30_000, step, 1).view(np.float32).reshape(100, 300),
        "reshaped": noise(7 * (1 + step // 16 % 5), step, 3).reshape(7, -1),
        "frozen": noise(200_000, 0, 1).view(np.uint8),
        "step": np.array(step),
    }
    if step // 8 % 2:
        tensors["visitor"] = noise(50_000, step, PERIOD).view(np.int32)
    return tensors


def check(tensors: Mapping[str, NDArray[Any]], step: int, rows: slice = slice(None)) -> None:
    """A tied name is optional, as a folder has it in its metadata alone."""
    expected = tensors_of(step)
    expected["dense"] = expected["dense"][rows]
    if "tied" in tensors:
        expected["tied"] = expected["frozen"]
    assert sorted(tensors) == sorted(expected), f"step {step} has {sorted(tensors)}"
    for name, values in expected.items():
        got = tensors[name]
        assert (got.dtype, got.shape) == (values.dtype, values.shape), f"'{name}' of step {step}"
        assert got.tobytes() == values.tobytes(), f"'{name}' of step {step} has wrong bits"


@dataclass
class Stage:
    """What all processes share. Each line of the ledger is one write, so none is ever cut."""

    root: Path
    servers: str
    next_step: Any

    def connect(self) -> gradkv.Store:
        while True:
            with contextlib.suppress(*PASSING):
                return gradkv.open(servers=self.servers, job=JOB, role="observer", log="error")

    def command(self, *words: object) -> list[str]:
        program = Path(os.environ["GRADKV_BIN_DIR"], "gradkv")
        common = ["--servers", self.servers, "--job", JOB, "-o", "log=error"]
        return [str(word) for word in (program, *words, *common)]

    def take_step(self) -> int:
        """Two may get the same, since a lock would not outlast a kill."""
        self.next_step.value += 1
        return int(self.next_step.value)

    def record(self, event: str, name: str, version: int, step: int) -> None:
        with open(self.root / "ledger", "ab", buffering=0) as ledger:
            ledger.write(f"{event} {name} {version} {step}\n".encode())

    def audit(self) -> dict[str, dict[str, list[int]]]:
        """Checks the ledger, and returns the versions of each event, for each name."""
        steps: dict[tuple[str, str], str] = {}
        versions: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for line in (self.root / "ledger").read_text().splitlines():
            event, name, version, step = line.split()
            first = steps.setdefault((name, version), step)
            assert first == step, f"version {version} of '{name}' was steps {first} and {step}"
            versions[event][name].append(int(version))
        for name, numbers in versions["acknowledged"].items():
            assert len(set(numbers)) == len(numbers), f"'{name}' gave out a number twice"
        return versions


def publisher(stage: Stage, name: str) -> None:
    kv = stage.connect()
    while True:
        step = stage.take_step()
        tensors = tensors_of(step)
        with contextlib.suppress(*PASSING):
            version = kv.publish(name, tensors | {"tied": tensors["frozen"]}, b"%d" % step)
            stage.record("acknowledged", name, version, step)
        time.sleep(PAUSE_S)


def folder_publisher(stage: Stage, name: str) -> None:
    folder = stage.root / f"source-{name}"
    folder.mkdir(exist_ok=True)
    while True:
        step = stage.take_step()
        safetensors.numpy.save_file(tensors_of(step), folder / "model.safetensors")
        (folder / "config.json").write_text(str(step))
        command = stage.command("publish", name, folder, "--note", step, "--json")
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode in (0, 1), done.stderr
        if done.returncode == 0:
            stage.record("acknowledged", name, json.loads(done.stdout)["version"], step)
        time.sleep(4 * PAUSE_S)


def follower(stage: Stage, name: str, pause_s: float, rows: slice = slice(None)) -> None:
    slices = {"dense": (0, rows.start, rows.stop)} if rows.stop else None
    reader, last = stage.connect().follow(name, slices=slices), 0
    while True:
        version = reader.update()
        assert version > last, f"version {version} of '{name}' came after {last}"
        check({k: v for k, v in reader.tensors.items() if "/" not in k}, int(reader.note), rows)
        stage.record("applied", name, version, int(reader.note))
        last = version
        time.sleep(pause_s)


def check_folder(folder: Path) -> int:
    """Returns its step."""
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    check(tensors, step := int(tensors["step"]))
    assert (folder / "config.json").read_text() == str(step), f"step {step} has another's config"
    return step


def folder_follower(stage: Stage, name: str) -> None:
    """Checks what a kill has left, and then each version, while --exec holds the folder still."""
    folder = stage.root / f"folder-{name}"
    if (folder / ".gradkv-follow/current").exists():
        check_folder(folder)
    hook = 'echo "at $GRADKV_VERSION $GRADKV_NOTE"; read -r _'
    command = stage.command("follow", name, folder, "--exec", hook)
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT) as process:
        assert process.stdin
        assert process.stdout
        line = b""
        for line in process.stdout:
            if line.startswith(b"at "):
                version, step = map(int, line.split()[1:])
                assert check_folder(folder) == step
                stage.record("applied", name, version, step)
                os.write(process.stdin.fileno(), b"\n")
    raise AssertionError(f"gradkv follow ended with {process.returncode}: {line!r}")
