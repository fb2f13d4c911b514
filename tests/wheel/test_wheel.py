"""The wheel of `make wheel`, installed as a user would."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BUILD, DEPS = Path(os.environ["BUILD"]), Path(os.environ["DEPS_DIR"])
[WHEEL] = BUILD.glob("gradkv-*-cp311-abi3-manylinux_2_28_*.whl")
[SYSROOT] = DEPS.glob("wheel/*/sysroot")
GLIBC = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|util|nss_files)\.so")
INSTALL = ["-m", "pip", "install", "--quiet", "--no-index", "--no-compile"]

Word = str | Path


def run(*command: Word, status: int = 0, cwd: Path | None = None, **variables: str) -> str:
    environment = {"PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1", **variables}
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120, check=False
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def bare_root(python: str, home: Path, *mounts: Word) -> Callable[..., str]:
    """Runs commands as user 1000, who sees glibc 2.28, /python, and /home to write in."""
    words: list[Word] = ["bwrap", "--unshare-all", "--unshare-user", "--die-with-parent"]
    words += ["--uid", "1000", "--gid", "1000", "--cap-drop", "ALL", "--proc", "/proc"]
    words += ["--dev", "/dev", "--tmpfs", "/tmp", "--bind", home, "/home", "--chdir", "/home"]
    words += ["--ro-bind", DEPS / f"python-{python}", "/python", "--symlink", "lib64", "/lib"]
    for library in (SYSROOT / "lib64").glob("*.so.*"):
        if GLIBC.match(library.name):
            words += ["--ro-bind", library, f"/lib64/{library.name}"]
    words += [*mounts, "--remount-ro", "/"]
    for file in WHEEL, HERE / "train.py":
        shutil.copy(file, home)
    return lambda *command, **rest: run(*words, *command, HOME="/home", **rest)


@pytest.mark.parametrize("python", ["oldest", "newest"])
@pytest.mark.parametrize("place", ["venv", ".local"])
def test_it_trains_in_a_root_without_its_libraries(python: str, place: str, tmp_path: Path) -> None:
    inside = bare_root(python, tmp_path)
    interpreter = "/python/bin/python"
    facts = "import os; print(os.getuid(), os.confstr('CS_GNU_LIBC_VERSION'))"
    assert inside(interpreter, "-c", facts) == "1000 glibc 2.28\n"
    if place == "venv":
        inside(interpreter, "-m", "venv", "--system-site-packages", "--without-pip", "venv")
        interpreter = "/home/venv/bin/python"
    inside(interpreter, *INSTALL, *(["--user"] if place == ".local" else []), WHEEL.name)

    # By itself the loader does not see the libraries that Python has brought.
    [loader] = (SYSROOT / "lib64").glob("ld-linux*")
    [extension] = tmp_path.rglob("_core.abi3.so")
    inside(f"/lib64/{loader.name}", "--list", "/home" / extension.relative_to(tmp_path))

    cli, daemon = (f"/home/{place}/bin/{name}" for name in ("gradkv", "gradkvd"))
    output = inside(cli, "run", "-n2", "-s1", "--", interpreter, "train.py")
    assert output.count("ps [1. 2. 3.]") == 2

    (tmp_path / "key").write_text(inside(cli, "keygen", "team").splitlines()[0] + "\n")
    (tmp_path / "gradkvd.conf").write_text("keys = /home/key\n")
    job = f"""if True:
        import os, subprocess, sys, gradkv, numpy
        with gradkv.Server(config="gradkvd.conf") as server:
            os.environ.update(GRADKV_SERVERS=server.address, GRADKV_KEY_FILE="key")
            os.environ.update(GRADKV_JOB="fit", GRADKV_SIZE="2", GRADKV_SHARED_MEMORY="off")
            ranks = [subprocess.Popen([sys.executable, "train.py"],
                                      env=dict(os.environ, GRADKV_RANK=rank)) for rank in "01"]
            assert [rank.wait() for rank in ranks] == [0, 0]
            del os.environ["GRADKV_SIZE"]
            subprocess.run(["{cli}", "export", "--compress", "w.npz"], check=True)
        print("exported", numpy.load("w.npz")["w"].round(3))"""
    output = inside(interpreter, "-c", job)
    assert output.count("ps [1. 2. 3.]") == 2
    assert "exported [1. 2. 3.]" in output
    assert "needs OpenBLAS" in inside(daemon, "--listen", "127.0.0.1:0", "--sum", "blas", status=1)


def test_it_trusts_the_systems_authorities(tmp_path: Path) -> None:
    certificate = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout key -out crt"
    names = "-subj /CN=ps -addext subjectAltName=IP:127.0.0.1"
    run("openssl", "req", "-x509", *f"{certificate} {names}".split(), cwd=tmp_path)
    inside = bare_root("oldest", tmp_path)
    inside("/python/bin/python", *INSTALL, "--user", WHEEL.name)
    files = "tls_cert='crt', tls_key='key'"
    connect = [
        "/python/bin/python",
        "-c",
        f"import gradkv; gradkv.open(gradkv.Server({files}), {files}).close()",
    ]
    assert "DeniedError" in inside(*connect, status=1)
    bundle = "/etc/ssl/certs/ca-certificates.crt"
    bare_root("oldest", tmp_path, "--ro-bind", tmp_path / "crt", bundle)(*connect)


@pytest.fixture(scope="module")
def installed(tmp_path_factory: pytest.TempPathFactory) -> Path:
    directory = tmp_path_factory.mktemp("installed")
    run(sys.executable, *INSTALL, "--no-deps", "--target", directory, WHEEL)
    return directory


def test_it_has_the_licences_and_nothing_of_the_builders_directories() -> None:
    with zipfile.ZipFile(WHEEL) as wheel:
        names = wheel.namelist()
        assert [name for name in names if bytes(DEPS) in wheel.read(name)] == []
    licensed = set(re.findall(r"dist-info/licenses/(\w+)-[^/]+/\w", "\n".join(names)))
    libraries = {"openssl", "zstd", "libevent", "inih", "jansson", "libzip", "libzlib", "bzip2"}
    assert licensed == {*libraries, "xxhash"}


def test_the_extension_shares_no_symbol_with_other_copies(installed: Path) -> None:
    loaded = re.findall(r"=> (\S+/gradkv/\S+)", run("ldd", installed / "gradkv/_core.abi3.so"))
    assert len(loaded) == 4
    symbols = run("nm", "--dynamic", installed / "gradkv/_core.abi3.so", *loaded)
    assert not re.findall(r" [^Aw] ((?:SSL|EVP|CRYPTO|OPENSSL|ZSTD|event)_\w+)", symbols)


@pytest.mark.parametrize("order", ["ssl, torch, gradkv", "gradkv, ssl, torch"])
@pytest.mark.parametrize("preload", ["", "libcrypto.so.3 libzstd.so.1 libevent_core-2.1.so.7"])
def test_it_lives_beside_other_copies(
    order: str, preload: str, installed: Path, tmp_path: Path
) -> None:
    (tmp_path / "key").write_text(f"team {os.urandom(32).hex()} write *\n")
    script = f"""if True:
        import {order}
        options = dict(key_file="key", shared_memory="off", zstd=True)
        with gradkv.Server(keys="key") as server, gradkv.open(server, **options) as kv:
            kv.init("w", torch.zeros(1 << 20))
            ssl.create_default_context()
            assert kv.pushpull("w", torch.ones(1 << 20)).sum() == 1 << 20
            assert kv.bytes_sent < 1 << 20"""
    run(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=str(installed), LD_PRELOAD=preload)


@pytest.mark.parametrize("headers", ["3.12", "newest"])
def test_later_headers_give_an_extension_for_3_11(headers: str, tmp_path: Path) -> None:
    package = shutil.copytree(ROOT / "client/python/gradkv", tmp_path / "gradkv")
    [include] = DEPS.glob(f"python-{headers}/include/python3.*")
    [compiler] = DEPS.glob("wheel/bin/*-conda-linux-gnu-gcc")
    libraries = DEPS / "wheel/lib"
    folders = ROOT / "include", include, DEPS / "wheel/include"
    flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", *(f"-I{folder}" for folder in folders)]
    links = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-levent_core", "-lssl", "-lcrypto"]
    inputs = [*ROOT.glob("client/python/ext/*.c"), BUILD / "wheel/lib/libgradkv.a"]
    run(compiler, *flags, *inputs, *links, "-lzstd", "-o", package / "_core.abi3.so")
    script = """if True:
        import sys, gradkv, numpy
        with gradkv.open() as kv:
            kv.init("w", numpy.zeros(1))
            pending = kv.pull("w", newer_than=1000, wait=False)
            finished = kv.set("v", numpy.zeros(1), wait=False)
            finished.wait()
            before = [sys.getrefcount(each) for each in (None, True, False)]
            for _ in range(500):
                pending.done(), finished.done(), finished.cancel()
                pending.add_done_callback(id), finished.add_done_callback(id)
            after = [sys.getrefcount(each) for each in (None, True, False)]
            assert all(abs(a - b) < 100 for a, b in zip(before, after)), (before, after)
            pending.cancel()"""
    run(DEPS / "python-oldest/bin/python", "-c", script, cwd=tmp_path)
