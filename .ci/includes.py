"""includes.py FILE...: checks that the C files include only what their layer may."""

import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

COMMON = ["base", "math", "codec", "schema", "wire", "slot", "roster", "shard", "replica"]
COMMON += ["worker", "net", "store", "host"]
PURE = ["common/slot", "common/shard", "common/roster", "common/replica", "common/worker"]

# Each layer, with those that it may include beside itself and the public header.
MAY_INCLUDE = {f"common/{name}": COMMON[:i] for i, name in enumerate(COMMON)} | {
    "include": [],
    "server": COMMON,
    "client/lib": COMMON,
    "client/cli": ["base", "math", "codec"],
    "client/python": [],
    "client/examples": [],
}

# All that pure code may take from outside: nothing of sockets, files, clocks or threads.
PURE_HEADERS = ["assert.h", "float.h", "fnmatch.h", "inttypes.h", "limits.h", "math.h", "std*.h"]
PURE_HEADERS += ["string.h", "strings.h", "xxhash.h", "zstd.h", "*intrin.h", "arm_neon.h"]


def layer_of(path: Path) -> str | None:
    return next((layer for layer in MAY_INCLUDE if path.is_relative_to(layer)), None)


def includes_of(path: Path) -> Iterator[tuple[str, Path | None]]:
    """Each header's name, and its file if it is one of ours."""
    for name in re.findall(r'^\s*#\s*include\s*[<"](.+?)[>"]', path.read_text(), re.MULTILINE):
        places = (
            folder / name for folder in (path.parent, Path("include"), Path("common"), Path())
        )
        found = next((place for place in places if place.is_file()), None)
        yield name, found.resolve().relative_to(Path.cwd()) if found else None


def impurities(path: Path, seen: set[Path]) -> Iterator[str]:
    seen.add(path)
    for name, ours in includes_of(path):
        if not ours and not any(fnmatch(name, pattern) for pattern in PURE_HEADERS):
            yield f"<{name}>"
        elif ours and ours not in seen:
            yield from (f"{name}, and so {inner}" for inner in impurities(ours, seen))


def violations(path: Path) -> Iterator[str]:
    layer = layer_of(path)
    if not layer:
        if not path.is_relative_to("tests"):
            yield f"is in no layer that {__file__} knows"
        return
    allowed = [layer, "include", *(f"common/{name}" for name in MAY_INCLUDE[layer])]
    for _, ours in includes_of(path):
        if ours and layer_of(ours) not in allowed:
            yield f"includes {ours}, which {layer} may not"
    if layer in PURE:
        yield from (f"must be pure, but includes {what}" for what in impurities(path, set()))


problems = [f"{name}: {what}" for name in sys.argv[1:] for what in violations(Path(name))]
sys.exit("\n".join(problems) or None)
