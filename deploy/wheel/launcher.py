#!python
"""Becomes the program of its own name in gradkv/bin, where that finds its libraries."""

import os
import signal
import sys

name = os.path.basename(os.path.realpath(__file__))
for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
    signal.signal(ignored_by_python, signal.SIG_DFL)
for directory in sys.path:
    program = os.path.join(directory, "gradkv", "bin", name)
    if os.path.isfile(program):
        os.execv(program, [program, *sys.argv[1:]])
sys.exit(f"{name}: {sys.executable} does not find the gradkv package: add it to PYTHONPATH")
