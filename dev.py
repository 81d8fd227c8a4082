"""python dev.py demo | test [pytest arguments] | install FOLDER REQUIREMENT...

`demo` and `test` install into .venv, and run there. `test` leaves out the slow tests, unless you
pass `-m slow` for those alone or `-m ""` for all. Nothing is installed a second time.
"""

import os
import subprocess
import sys
import venv
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parent
QUICK_TESTS = ["pytest", "-n", "2", "--dist", "loadfile", "-m", "not slow"]


def install(folder, *requirements):
    """Makes the venv meet the requirements, and returns its Python."""
    folder = ROOT / folder
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    # A record of each install that has worked, which holds until the dependencies change.
    record = folder / f"installed-{zlib.crc32(repr(requirements).encode()):08x}.toml"
    project = (ROOT / "pyproject.toml").read_bytes()
    if not (record.exists() and record.read_bytes() == project):
        print(f"Installing {' '.join(requirements)} into {folder.name} ...", flush=True)
        run(python, "pip", "install", "--quiet", "--no-compile", *requirements)
        record.write_bytes(project)
    return python


def run(python, *command):
    if status := subprocess.call([python, "-m", *command], cwd=ROOT):
        sys.exit(status)


if __name__ == "__main__":
    # Compiling only what gets imported saves minutes, if Python may keep the result.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    match sys.argv[1:]:
        case ["demo", *arguments]:
            run(install(".venv", "--editable", "."), "nanguard_env", "demo", *arguments)
        case ["test", *arguments]:
            run(install(".venv", "--editable", ".[dev]"), *QUICK_TESTS, *arguments)
        case ["install", folder, *requirements]:
            install(folder, *requirements)
        case _:
            sys.exit(__doc__)
