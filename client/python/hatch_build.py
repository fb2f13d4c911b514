"""The wheel's build hook: make builds the extension and the programs, and they are added to it."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).parent
PROGRAMS = ("gradkvd", "gradkv")


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", "cc"))


def compiles(header: str, link: str, scratch: Path) -> bool:
    flags = shlex.split(" ".join(os.environ.get(name, "") for name in ("CPPFLAGS", "LDFLAGS")))
    command = [*compiler(), *flags, "-x", "c", "-", "-o", str(scratch / "probe")]
    source = f'#include "{header}"\nint main(void) {{ return 0; }}\n'
    command += [f"-l{link}"] if link else []
    result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    return result.returncode == 0


def missing(scratch: Path) -> dict[str, str]:
    """What the build needs and does not find, each with its Debian package."""
    tools = {compiler()[0]: "gcc", "make": "make", "objcopy": "binutils"}
    absent = {tool: package for tool, package in tools.items() if not shutil.which(tool)}
    if absent:
        return absent
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        absent["Python's headers"] = "python3-dev"
    for library in runpy.run_path(str(HERE / "gradkv/_system.py"))["LIBRARIES"]:
        if not compiles(library.header, library.link, scratch):
            absent[library.name] = library.build_package
    return absent


class MakeHook(BuildHookInterface):  # type: ignore[misc,type-arg,unused-ignore]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit("gradkv has no editable install: run `make python`, and set PYTHONPATH")
        self.scratch = tempfile.TemporaryDirectory(prefix="gradkv-wheel-")
        build_data["pure_python"] = False
        build_data["tag"] = "cp311-abi3-" + sysconfig.get_platform().replace("-", "_")
        if stage := os.environ.get("GRADKV_WHEEL_STAGE"):  # `make wheel` has built it all
            build_data["force_include"].update({str(p): p.name for p in Path(stage).iterdir()})
            return

        build = Path(self.scratch.name)
        if absent := missing(build):
            sys.exit(
                f"gradkv cannot be built without {', '.join(absent)}. "
                f"On Debian or Ubuntu: apt install {' '.join(absent.values())}"
            )

        extension = build / "python/gradkv/_core.abi3.so"
        programs = [build / "bin" / name for name in PROGRAMS]
        make = ["make", f"-j{len(os.sched_getaffinity(0))}", f"BUILD={build}"]
        make += [f"PYTHON_INCLUDE={sysconfig.get_path('include')}", "SANITIZE=", "WERROR="]
        environment = {"CFLAGS": "-O2", **os.environ, "MAKEFLAGS": ""}
        subprocess.run([*make, extension, *programs], cwd=self.root, env=environment, check=True)

        build_data["force_include"][str(extension)] = "gradkv/_core.abi3.so"
        build_data["shared_scripts"].update({str(path): path.name for path in programs})

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
