"""python -m benchmarks [NAME ...]: prints the tables of docs/benchmarks.md."""

import importlib
import os
import platform
import sys
import tempfile
import warnings

from tests.isolation import keep_ray_local

NAMES = ("many_envs", "overhead", "forms", "scaling", "training", "running", "faults", "lines")
NAMES += ("causes", "healthy", "hunting", "learning")

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"Unknown: {', '.join(unknown)}. The benchmarks are: {', '.join(NAMES)}.")
    keep_ray_local()
    warnings.simplefilter("ignore")
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    modules = [importlib.import_module(f"benchmarks.{name}") for name in sys.argv[1:] or NAMES]
    with tempfile.TemporaryDirectory() as folder:
        start = os.getcwd()
        os.chdir(folder)
        for module in modules:
            print(f"\n## {module.__doc__.splitlines()[0]}\n", flush=True)
            module.main()
        os.chdir(start)
