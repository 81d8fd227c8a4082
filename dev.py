"""python dev.py demo | test [pytest arguments]: installs into .venv, and runs there."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TASKS = {
    "demo": (".", ["nanguard_env", "demo"]),
    "test": (".[dev]", ["pytest", "-n", "2", "--dist", "loadfile", "--no-loadscope-reorder"]),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    requirement, command = TASKS[sys.argv[1]]
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True)
    print(f"Installing {requirement} into .venv ...", flush=True)
    # Compiling only what gets imported saves minutes, if Python may keep the result.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    install = [PYTHON, "-m", "pip", "install", "-q", "--no-compile", "--editable", requirement]
    run = [PYTHON, "-m", *command, *sys.argv[2:]]
    sys.exit(subprocess.call(install, cwd=ROOT) or subprocess.call(run, cwd=ROOT))
