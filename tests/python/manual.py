"""The manual's pages, and what following them takes."""

import os
import re
import sys

from cli_support import GRADKV
from conftest import ROOT

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def page(name):
    return (ROOT / "docs" / name).read_text()


def as_installed():
    """An environment that has gradkv's programs, and this Python's, on its path."""
    path = [os.path.dirname(GRADKV), os.path.dirname(sys.executable), os.environ["PATH"]]
    return {**os.environ, "PATH": ":".join(path)}
