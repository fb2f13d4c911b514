"""pack.py BUILD VERSION OUT: makes OUT/gradkv-*.whl from what `make wheel` compiled in BUILD.

It runs in the conda environment that the libraries come from.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PREFIX = Path(sys.prefix)
EXTENSION = "_core.abi3.so"
PROGRAMS = ("gradkvd", "gradkv")
GLIBC = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread)\.so")
HEADERS_ONLY = ["include/xxhash.h"]
INIH_LICENCE = Path("/usr/share/doc/libinih-dev/copyright")


def run(*command: str | Path, **variables: str) -> str:
    environment = {**os.environ, "PATH": f"{PREFIX}/bin:{os.environ['PATH']}", **variables}
    return subprocess.check_output(command, env=environment, text=True)


def libraries_of(binary: Path, places: list[Path]) -> dict[str, Path]:
    """All that it loads beside glibc, by soname."""
    found = {}
    for name in run("patchelf", "--print-needed", binary).split():
        if not GLIBC.match(name):
            [found[name]] = [place / name for place in places if (place / name).exists()]
            found |= libraries_of(found[name], places)
    return found


def exports_of(library: Path) -> list[str]:
    lines = run(f"{platform.machine()}-conda-linux-gnu-nm", "-D", "--defined-only", library)
    symbols = (line.split()[1:] for line in lines.splitlines())
    return [name.split("@")[0] for kind, name in symbols if kind != "A" and name[0] != "_"]


def private(soname: str) -> str:
    return "libgradkv_" + soname.removeprefix("lib")


def forget_prefix(library: Path) -> None:
    """OpenSSL would take its configuration, modules and authorities from the builder's directory,
    which on another machine may be anybody's. This gives it one that cannot exist."""
    data = library.read_bytes()
    if match := re.search(rb'OPENSSLDIR: "([^"]+)/ssl"', data):
        library.write_bytes(data.replace(match[1], b"/proc/0".ljust(len(match[1]), b"/")))


def bundle(build: Path, package: Path, scratch: Path) -> list[Path]:
    """Fills `package` with the binaries, and returns the libraries that it took."""
    places = [PREFIX / "lib", build / "inih"]
    extension = build / "python/gradkv" / EXTENSION
    files = {package / EXTENSION: extension}
    files |= {package / "bin" / name: build / "bin" / name for name in PROGRAMS}
    libraries = {
        name: path for f in files.values() for name, path in libraries_of(f, places).items()
    }
    files |= {package / "lib" / private(name): path for name, path in libraries.items()}

    # A file name of its own is not enough: the loader prefers any symbol that the process has
    # loaded globally, and would mix two versions of OpenSSL.
    exports = {
        name for path in libraries_of(extension, places).values() for name in exports_of(path)
    }
    renames = scratch / "renames"
    renames.write_text("".join(f"{name} gradkv_{name}\n" for name in sorted(exports)))

    for copy, source in files.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
        copy.chmod(0o755)
        forget_prefix(copy)
        run("patchelf", "--rename-dynamic-symbols", renames, copy)
        for name in sorted(libraries.keys() & run("patchelf", "--print-needed", copy).split()):
            run("patchelf", "--replace-needed", name, private(name), copy)
        if copy.parent.name == "lib":
            run("patchelf", "--set-soname", copy.name, copy)
        to_libraries = os.path.relpath(package / "lib", copy.parent)
        run("patchelf", "--force-rpath", "--set-rpath", f"$ORIGIN/{to_libraries}", copy)
    return list(libraries.values())


def copy_licences(libraries: list[Path], directory: Path) -> None:
    """Each goes into a folder that is named for the package and its version."""
    records = [json.loads(path.read_text()) for path in PREFIX.glob("conda-meta/*.json")]
    owners = {file: record for record in records for file in record["files"]}
    from_conda = [f"lib/{path.name}" for path in libraries if not path.name.startswith("libinih.")]
    for file in from_conda + HEADERS_ONLY:
        record = owners[file]
        texts = Path(record["extracted_package_dir"], "info/licenses")
        if not texts.is_dir():
            sys.exit(
                f"the licence of {record['name']} is not in {texts}: remove {PREFIX} and retry"
            )
        folder = directory / f"{record['name']}-{record['version']}"
        shutil.copytree(texts, folder, dirs_exist_ok=True)
    version = run("dpkg-query", "-W", "-f", "${source:Upstream-Version}", "libinih-dev")
    (directory / f"inih-{version}").mkdir()
    shutil.copy(INIH_LICENCE, directory / f"inih-{version}")


def pack(build: Path, version: str, out: Path, scratch: Path) -> None:
    stage = scratch / "stage"
    libraries = bundle(build, stage / "gradkv", scratch)
    copy_licences(libraries, stage / f"gradkv-{version}.dist-info/licenses")
    scripts = stage / f"gradkv-{version}.data/scripts"
    scripts.mkdir(parents=True)
    for name in PROGRAMS:
        shutil.copyfile(Path(__file__).with_name("launcher.py"), scripts / name)
        (scripts / name).chmod(0o755)

    run("hatchling", "build", "-t", "wheel", "-d", scratch, GRADKV_WHEEL_STAGE=str(stage))
    [wheel] = scratch.glob("*.whl")
    for old in out.glob("gradkv-*-manylinux*.whl"):
        old.unlink()
    # auditwheel has nothing left to add. It checks the binaries, and gives the wheel its tag.
    tag = f"manylinux_2_28_{platform.machine()}"
    run("auditwheel", "repair", "--plat", tag, "--only-plat", "--wheel-dir", out, wheel)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="gradkv-wheel-") as temporary:
        pack(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), Path(temporary))
