"""Turns the output of `make --dry-run` into the compile_commands.json that clang-tidy reads."""

import json
import os
import re
import sys

commands = [
    {"directory": os.getcwd(), "command": match[0], "file": match[1]}
    for match in re.finditer(r"^.* -c (\S+\.c) -o \S+$", sys.stdin.read(), re.MULTILINE)
]
json.dump(commands, sys.stdout, indent=1)
