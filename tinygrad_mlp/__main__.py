"""``python -m tinygrad_mlp script.py``: run a PyTorch program with ``torch`` meaning this package.

Python is started afresh on the program, which so has its usual argv, ``__main__``, tracebacks and
exit code. ``aliasing/sitecustomize.py`` sets up the alias, there and in each child process.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys

from tinygrad_mlp import aliasing

_USAGE = """\
usage: python -m tinygrad_mlp [--eager] (script.py | -m module | -c code) [arguments]

Runs a PyTorch program with `torch` meaning tinygrad_mlp, under tg.accelerate().
  --eager  run each op on NumPy, without tg.accelerate()"""


def main(arguments: list[str]) -> int:
    """Run the program that ``arguments`` name."""
    eager = arguments[:1] == ["--eager"]
    program = arguments[eager:]
    if program[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return 0
    if not program or (program[0].startswith("-") and program[0] not in ("-m", "-c")):
        print(_USAGE, file=sys.stderr)
        return 2
    if sys.flags.no_site:
        print("python -m tinygrad_mlp needs the site module. Leave out -S.", file=sys.stderr)
        return 2
    command = [sys.executable, *_interpreter_options(), *program]
    if os.name == "posix":
        os.execve(sys.executable, command, _environment(eager))
    with subprocess.Popen(command, env=_environment(eager)) as child:  # Windows has no true exec
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the program's to handle
        return child.wait()


def _interpreter_options() -> list[str]:
    """This interpreter's options, but for -E, with which the alias would not be found."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if sys.flags.isolated:
        options += ["-s", "-P"]
    if sys.flags.interactive:
        options.append("-i")
    if getattr(sys.stdout, "write_through", False):
        options.append("-u")
    return [option for option in options if option not in ("-E", "-I")]


def _environment(eager: bool) -> dict[str, str]:
    variables = dict(os.environ)
    if sys.flags.ignore_environment:
        variables = {name: text for name, text in variables.items() if name[:6] != "PYTHON"}
    folders = filter(None, [*aliasing.__path__, variables.get("PYTHONPATH")])
    return variables | {
        "PYTHONPATH": os.pathsep.join(folders),
        "TINYGRAD_MLP_PYTHON": repr((sys.prefix, sys.hexversion)),
        "TINYGRAD_MLP_EAGER": "1" if eager else "",
    }


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
