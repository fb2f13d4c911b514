"""The tutorials, followed as they stand.

A `python` block is saved under the name that the text gives it, and the `sh` blocks run in one
shell. A `text` block has lines that the commands before it print, with `...` for anything.
"""

import contextlib
import os
import re
import signal
import subprocess

import pytest
from launch import PATIENCE_S
from manual import FENCE, as_installed, page

# The tutorials name their ports, so each gets a network of its own.
ALONE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
NEXT_BLOCK = "-- next block --"
# It would upset another tutorial in the same shell.
NO_VARIABLE_IS_LEFT = 'test -z "${GRADKV_KEY_FILE-}${GRADKV_SERVERS-}${GRADKV_JOB-}"'


def run_alone(script, folder):
    env = {**as_installed(), "GRADKV_CONNECT_TIMEOUT": str(PATIENCE_S)}
    if subprocess.run([*ALONE, "ip", "link"], capture_output=True, check=False).returncode:
        pytest.skip("cannot make a network namespace")
    with (folder / "output").open("a+") as log:
        shell = subprocess.Popen(
            [*ALONE, "bash", "-euc", f"ip link set lo up\n{script}"],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(PATIENCE_S)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)
        log.seek(0)
        output = log.read()
    assert shell.wait() == 0, output
    return output


def follow(tutorial, folder):
    """Returns all that its commands print."""
    text = page(f"tutorials/{tutorial}.md")
    commands, shown = [], []
    for block in FENCE.finditer(text):
        kind, body = block.groups()
        if kind == "python":
            name = re.findall(r"Save this as `(.*?)`", text[: block.start()])[-1]
            (folder / name).write_text(body)
        elif kind == "sh":
            commands.append(body)
        else:
            assert kind == "text"
            shown += [(len(commands) - 1, line) for line in body.splitlines()]
    commands.append(NO_VARIABLE_IS_LEFT)
    output = run_alone(f"echo '{NEXT_BLOCK}'\n".join(commands), folder)
    assert shown
    for index, line in shown:
        pattern = " +".join(map(re.escape, line.split())).replace(re.escape("..."), ".+")
        assert re.search(pattern, output.split(NEXT_BLOCK)[index]), f"{line}\n{output}"
    return output


def test_data_parallel_training(tmp_path):
    follow("data-parallel", tmp_path)


def test_huge_embeddings(tmp_path):
    follow("embeddings", tmp_path)


def test_publishing_weights(tmp_path):
    trainers, followers = re.findall(r"weights sum to (-?[\d.]+)", follow("publishing", tmp_path))
    assert trainers == followers
