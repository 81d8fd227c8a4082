"""Every Python process of a `nanguard run` begins here, as this folder is on its PYTHONPATH.

That may be another Python than the command's, even one that is too old for the package.
"""

import importlib
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start(settings: str) -> None:
    """The package comes from beside this file, so that it is the command's own version."""
    path = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py")
    spec = importlib.util.spec_from_file_location("nanguard_env", path)
    if spec and spec.loader and spec.name not in sys.modules:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("nanguard_env.run.hooks").start(settings)


def _run_the_one_that_this_hides() -> None:
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)  # the import that is under way looks for it


sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
try:
    if sys.version_info >= (3, 10) and os.environ.get("NANGUARD_RUN"):
        _start(os.environ["NANGUARD_RUN"])
finally:
    _run_the_one_that_this_hides()
