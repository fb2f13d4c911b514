"""The public interface against its record in tests/data/interface.

A line that goes or changes may break somebody's program. What has been added since the last release
is in its folder `unreleased`, which running these tests with RECORD_INTERFACE=1 writes anew.
"""

import dataclasses
import inspect
import os
import re
import subprocess

import pytest
from cli_support import cli, commands, daemon_help, flags
from conftest import BIN, ROOT

import gradkv


def symbols():
    words = ["nm", "--dynamic", "--defined-only", "--just-symbols", BIN.parent / "lib/libgradkv.so"]
    return subprocess.check_output(words, text=True).split()


def header():
    """Each macro, constant, prototype and member of a struct, the last with its place."""
    text = re.sub(r"/\*.*?\*/|\\\n", "", (ROOT / "include/gradkv.h").read_text(), flags=re.DOTALL)
    yield from re.findall(r"#define GKV_(?!VERSION).*", text)
    text = re.sub(r'^#.*|^extern "C" \{|^\}$', "", text, flags=re.MULTILINE)
    text = re.sub(r"(static inline [^{]*)\n\{\n(?:    .*\n)*", r"\1;", text)
    for declaration in re.findall(r"(?:[^;{]|\{[^}]*\})+;", text):
        head, _, body = declaration.partition("{")
        head, body = head.strip().removeprefix("typedef "), body.partition("}")[0]
        if not body:
            yield re.sub(
                r" ?(?<=[ *])(?<!\(\*)\w+(?=[,)[])", "", declaration
            )  # without parameters' names
        elif head.startswith("enum"):
            yield from (f"{head}: {one}" for one in body.split(",") if one.strip())
        else:
            yield from (f"{head} [{i}]: {one}" for i, one in enumerate(body.split(";")[:-1]))


def signature(function):
    """Without annotations, which may get more precise."""
    whole = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in whole.parameters.values()]
    return whole.replace(parameters=bare, return_annotation=whole.empty)


def describe(name, thing):
    if inspect.isfunction(thing):
        yield f"{name}{signature(thing)}"
    elif not inspect.isclass(thing):
        yield name
    else:
        bases = [base.__name__ for base in thing.__mro__[1:-1] if base.__name__[0] != "_"]
        yield f"class {name}({', '.join(bases)})"
        members = {}
        for part in reversed(thing.__mro__):
            if part is thing or part.__name__.startswith("_"):
                members.update(dict.fromkeys(inspect.get_annotations(part)))
                if not dataclasses.is_dataclass(part):  # whose methods are generated
                    members.update(vars(part))
        for member, value in members.items():
            special = member.startswith("__") and inspect.isfunction(value)
            if special or not member.startswith("_"):
                yield from describe(f"{name}.{member}", value)


def python():
    for name in "__version__", "open", *gradkv.__all__:
        yield from describe(f"gradkv.{name}", getattr(gradkv, name))


def pytorch():
    package = pytest.importorskip("gradkv.torch", exc_type=ImportError)  # as under a preloaded ASan
    for name in package.__all__:
        yield from describe(f"gradkv.torch.{name}", getattr(package, name))


def options():
    return [f"{option.name}={option.default}" for option in gradkv.options()]


def programs():
    texts = {f"gradkv {command}": cli(command, "--help").stdout for command in commands()}
    shared = flags(cli("--help").stdout)
    yield from (f"gradkv {' '.join(flag)}" for flag in shared)
    yield from (f"gradkvd {' '.join(flag)}" for flag in flags(daemon_help()))
    for program, text in texts.items():
        yield program
        yield from (f"{program} {' '.join(flag)}" for flag in flags(text) if flag not in shared)


def is_extended(old, present):
    """Whether it is a function that has only gained parameters with defaults, at the end."""
    parts = re.fullmatch(r"(.*?)((?:, \*\*\w+)?\))", old)
    extension = parts and re.escape(parts[1]) + r"(, (\*|\w+=[^,]+))+" + re.escape(parts[2])
    return bool(extension) and any(re.fullmatch(extension, line) for line in present)


@pytest.mark.parametrize("part", [symbols, header, python, pytorch, options, programs])
def test_the_interface_is_as_recorded(part):
    record = ROOT / f"tests/data/interface/{part.__name__}.txt"
    additions = record.parent / "unreleased" / record.name
    released = set(record.read_text().splitlines())
    present = {" ".join(line.split()) for line in part()}
    new = sorted(present - released)
    if os.environ.get("RECORD_INTERFACE") and (new or additions.exists()):
        additions.parent.mkdir(exist_ok=True)
        additions.write_text("".join(f"{line}\n" for line in new))
    gone = [line for line in sorted(released - present) if not is_extended(line, new)]
    assert gone == [], "these have gone or changed"
    recorded = additions.read_text().splitlines() if additions.exists() else []
    assert new == recorded, "run again with RECORD_INTERFACE=1"


def test_the_library_exports_exactly_the_functions_of_its_header():
    prototypes = [line for line in header() if not re.match(r"\s*(#|typedef|static)", line)]
    declared = set(re.findall(r"(gkv_\w+)\(", "".join(prototypes)))
    assert {name.split("@")[0] for name in symbols() if "@" in name} == declared
