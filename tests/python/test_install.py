"""pip installs into new virtual environments. These fetch NumPy and the build backend."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from conftest import BIN, ROOT
from launch import run_program
from manual import FENCE, page

import gradkv

# The three builds do not optimize, and with ccache only the first compiles.
ENVIRONMENT = {**os.environ, "CFLAGS": "-O0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
if shutil.which("ccache"):
    ENVIRONMENT.update(
        CC="ccache cc", CCACHE_DEPEND="1", CCACHE_DIR=str(BIN.parent / "tests/ccache")
    )
for variable in "PYTHONPATH", "GRADKV_BIN_DIR", "LD_PRELOAD", "PYTHONDONTWRITEBYTECODE":
    ENVIRONMENT.pop(variable, None)


def run(*command, cwd, status=0, **variables):
    env = {**ENVIRONMENT, **variables}
    return run_program(*command, status=status, timeout_s=600, cwd=cwd, env=env)


def first_example():
    return next(text for kind, text in FENCE.findall(page("python.md")) if kind == "python")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with the tree as it is now, committed or not."""
    copy = tmp_path_factory.mktemp("source") / "gradkv"
    shutil.copytree(
        ROOT, copy, ignore=shutil.ignore_patterns(".git", "build", ".*_cache", "__pycache__")
    )
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "All", cwd=copy)
    return copy


def build(source, kind, directory, status=0, **variables):
    command = [sys.executable, "-m", "build", f"--{kind}", "--no-isolation", "--outdir", directory]
    return run(*command, cwd=source, status=status, **variables)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_install(kind, source, tmp_path):
    if kind == "git":
        package = f"git+file://{source}"
    else:
        build(source, kind, tmp_path / "dist")
        [package] = (tmp_path / "dist").iterdir()
        assert kind == "sdist" or "-cp311-abi3-" in package.name
    programs = tmp_path / "venv/bin"
    python = programs / "python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv", cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", package, cwd=tmp_path)

    for program in "gradkv", "gradkvd":
        assert gradkv.__version__ in run(programs / program, "--version", cwd=tmp_path)
    [installed] = (tmp_path / "venv").glob("lib/python3.??/site-packages/gradkv")
    assert {"py.typed", "_core.pyi", "torch"} <= {path.name for path in installed.iterdir()}
    (tmp_path / "example.py").write_text(first_example())
    assert "[1. 2. 3.]" in run(python, "example.py", cwd=tmp_path)
    output = run(programs / "gradkv", "run", "-n2", "-s1", "--", python, "example.py", cwd=tmp_path)
    assert output.count("[1. 2. 3.]") == 2
    served = "import gradkv; print(gradkv.open(gradkv.Server()).mode)"
    assert run(python, "-c", served, cwd=tmp_path) == "ps\n"


def test_a_library_missing_at_the_build_is_named_with_its_package(source, tmp_path):
    for header in "zstd.h", "ini.h":
        (tmp_path / header).write_text("#error not installed\n")
    output = build(source, "wheel", tmp_path, status=1, CPPFLAGS=f"-I{tmp_path}")
    assert "without zstd, inih. On Debian or Ubuntu: apt install libzstd-dev libinih-dev" in output


def test_a_library_missing_at_the_import_is_named_with_its_package(tmp_path):
    shutil.copytree(Path(gradkv.__file__).parent, tmp_path / "gradkv")
    extension = tmp_path / "gradkv/_core.abi3.so"
    extension.write_bytes(extension.read_bytes().replace(b"libzstd.so.1", b"libzstd.so.X"))
    output = run(sys.executable, "-c", "import gradkv", cwd=tmp_path, status=1)
    assert "ImportError: libzstd.so.X" in output
    assert "apt install libzstd1" in output


def test_a_library_that_the_daemon_lacks_is_named_with_its_package(tmp_path, monkeypatch):
    daemon = Path(shutil.copy(BIN / "gradkvd", tmp_path))
    daemon.write_bytes(daemon.read_bytes().replace(b"libinih.so.1", b"libinih.so.X"))
    monkeypatch.setenv("GRADKV_BIN_DIR", str(tmp_path))
    with pytest.raises(gradkv.Error, match="apt install libinih1"):
        gradkv.Server()
