"""The README and the manual against the product: examples, options, flags and links."""

import os
import re
import shlex

import pytest
from cli_support import cli, commands, daemon_help, environment, flags
from conftest import BIN, ROOT
from launch import run_program
from manual import FENCE, as_installed, page

import gradkv

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def follow_example(text, language, file, folder, env):
    """Saves the first example in a language, and runs the commands that follow it.

    Returns what each `gradkv run` prints. Lines that install are left to tests of their own.
    """
    blocks = FENCE.findall(text)
    index = [kind for kind, _ in blocks].index(language)
    (folder / file).write_text(blocks[index][1])
    lines = [line for line in blocks[index + 1][1].splitlines() if " install" not in line]
    outputs = [(line, run_program("sh", "-c", line, cwd=folder, env=env)) for line in lines]
    runs = [output for line, output in outputs if line.startswith("gradkv run")]
    assert runs
    return runs


def test_the_readmes_c_example_runs_from_the_debian_package(tmp_path):
    if "LD_PRELOAD" in os.environ:
        pytest.skip("a sanitized library does not link into a plain program")
    (build := tmp_path / "build").mkdir()
    for folder in "bin", "lib":
        (build / folder).symlink_to(BIN.parent / folder)
    built = ["bin/gradkv", "bin/gradkvd", "lib/libgradkv.so", "lib/libgradkv.a"]
    keep = [f"--old-file={build / name}" for name in built]  # what is under test stays as it is
    env = environment(MAKEFLAGS="", DPKG_DEB_COMPRESSOR_TYPE="none")
    inner = shlex.join(["make", *keep])  # make does not pass those flags on
    make = ["make", "-s", f"BUILD={build}", f"DEB_BUILD={build}", f"MAKE={inner}", "deb"]
    run_program(*make, cwd=ROOT, env=env)
    assert not (build / "obj").exists()
    [package] = build.glob(f"gradkv_{gradkv.__version__}_*.deb")
    root = tmp_path / "root"
    run_program("dpkg-deb", "--extract", package, root)
    [libraries] = root.glob("usr/lib/*-linux-*")
    env.update(
        PATH=f"{root}/usr/bin:{env['PATH']}",
        PKG_CONFIG_PATH=f"{libraries}/pkgconfig",
        PKG_CONFIG_SYSROOT_DIR=str(root),
        LD_LIBRARY_PATH=str(libraries),
    )
    for output in follow_example(PAGES[0].read_text(), "c", "fit.c", tmp_path, env):
        assert output.count("w = (1.50, 15.00)") == 4  # the mean of the four ranks' points


def test_the_first_python_example_runs(tmp_path):
    for output in follow_example(page("python.md"), "python", "fit.py", tmp_path, as_installed()):
        assert sorted(re.findall(r"rank (\d) of 4: \[1\. 2\. 3\.\]", output)) == list("0123")


def test_the_page_of_options_lists_exactly_the_librarys():
    tables = page("options.md").split("## Of a connection")[1].split("### Formulas")[0]
    of_a_connection, of_a_key = tables.split("\n## ", 1)
    for text, of_key in (of_a_connection, False), (of_a_key, True):
        first_cells = "".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE))
        listed = set(re.findall(r"`(\w+)`", first_cells))
        assert listed == {option.name for option in gradkv.options() if option.of_key == of_key}


def mentions(text, word):
    return re.search(rf"(?<![\w-]){word}(?![\w-])", text)


@pytest.mark.parametrize("command", commands())
def test_the_manual_has_every_command_and_its_flags(command):
    overview = page("cli.md")
    assert mentions(overview, f"`(gradkv )?{command}")
    common = overview.split("## Common to all commands")[1].split("\n## ")[0]
    own = page({"run": "launching.md", "bench": "bench.md"}.get(command, "cli.md"))
    if own == overview:
        sections = [part for part in own.split("\n## ") if mentions(part.split("\n")[0], command)]
        own = "".join(sections) or own
    for spellings in flags(cli(command, "--help").stdout):
        assert any(mentions(common + own, spelling) for spelling in spellings), spellings


def test_the_manual_has_every_flag_of_the_daemon():
    settings = page("deployment.md").split("## Configuring")[1].split("\n## ")[0]
    for [flag] in flags(daemon_help()):
        assert mentions(settings, f"(`|--){flag.removeprefix('--')}"), flag


def anchors(path):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(path):
    """Each relative link of a page, as the file and the heading that it leads to."""
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", path.read_text()))
    for target in re.findall(r"\]\(([^)\s]+)\)", prose):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            yield (path.parent / file).resolve() if file else path, anchor


def test_every_relative_link_resolves():
    broken = [
        f"{path.name}: {os.path.relpath(file, path.parent)}#{anchor}"
        for path in PAGES
        for file, anchor in links(path)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken, "\n".join(broken)


def test_the_index_has_every_page():
    index = ROOT / "docs/README.md"
    listed = {index, *(file for file, _ in links(index))}
    assert [path.name for path in PAGES[1:] if path not in listed] == []


def test_every_file_that_the_manual_names_exists():
    source = r"(?<![\w/.-])(?:client|common|server|include|deploy|tests|docs)/[\w./-]*\w"
    missing = [
        f"{path.name}: {named}"
        for path in PAGES
        for named in re.findall(source, path.read_text())
        if not (ROOT / named).exists() and not re.search("NAME|TARGET", named)
    ]
    assert not missing, "\n".join(missing)
