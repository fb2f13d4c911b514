"""Running the real `gradkv` program, with pipes or on a terminal."""

import contextlib
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios
from pathlib import Path

import safetensors.numpy
from conftest import BIN, PATIENCE_S, until

GRADKV = str((BIN / "gradkv").resolve())


def environment(job=None, **more):
    """The preloaded runtime of a sanitized run is for Python: the program has its own."""
    env = {**(job.environment() if job else os.environ), **more}
    return {k: v for k, v in env.items() if k not in ("LD_PRELOAD", "ASAN_OPTIONS")}


def cli(*words, job=None, status=0, env=None, program=GRADKV, **popen):
    """Runs a command, on `job` if given, and checks its exit status."""
    done = subprocess.run(
        [program, *map(str, words)],
        env=environment(job, **(env or {})),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        check=False,
        **popen,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Sanitizer" not in done.stderr, done.stderr
    assert "runtime error" not in done.stderr, done.stderr
    return done


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def cli_json(*words, **how):
    return strict_json(cli(*words, "--json", **how).stdout)


def refusal(*words, status=1, **how):
    return cli(*words, status=status, **how).stderr


def commands():
    return re.findall(r"^  ([a-z]+) ", cli("--help").stdout, re.MULTILINE)


def daemon_help():
    return subprocess.check_output([BIN / "gradkvd", "--help"], env=environment(), text=True)


def flags(help_text):
    """The spellings of each flag, such as ("-f", "--force")."""
    found = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)", help_text.split("\nFlags")[-1], re.MULTILINE)
    assert found
    return [tuple(filter(None, spellings)) for spellings in found]


def write_secret(path, text):
    path.touch(0o600)
    path.write_text(text)
    return path


def fill(job, arrays, **options):
    with job.open() as kv:
        for name, value in arrays.items():
            kv.set(name, value, **options)


def save_sharded(folder, arrays, shards=3):
    """A model's folder, laid out as by save_pretrained."""
    Path(folder).mkdir()
    files = {
        name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors"
        for i, name in enumerate(arrays)
    }
    for file in set(files.values()):
        part = {name: arrays[name] for name in arrays if files[name] == file}
        safetensors.numpy.save_file(part, Path(folder, file), {"format": "pt"})
    index = {
        "metadata": {"total_size": sum(a.nbytes for a in arrays.values())},
        "weight_map": files,
    }
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


class Terminal:
    """A command on a terminal of 80 by 24."""

    def __init__(self, *words, job=None):
        self.keyboard, self.tty = pty.openpty()
        fcntl.ioctl(self.tty, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        os.set_blocking(self.keyboard, False)
        self.seen = b""
        self.process = subprocess.Popen(
            [GRADKV, *map(str, words)],
            env=environment(job, TERM="xterm"),
            stdin=self.tty,
            stdout=self.tty,
            stderr=self.tty,
        )

    def text(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self.seen += os.read(self.keyboard, 65536)
        return self.seen.decode(errors="replace").replace("\r\n", "\n")

    def await_text(self, text):
        until(lambda: text in self.text() or self.process.poll() is not None)
        assert text in self.text()

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def wait(self):
        until(lambda: self.text() is not None and self.process.poll() is not None)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self.tty)
