"""Scripts and commands, run in this process for the tests in which a new one is not the point."""

import contextlib
import io
import linecache
import os
import runpy
import subprocess
import sys
import warnings

import gymnasium as gym
import pytest

from nanguard_env.cli.main import main


def python(script, *arguments):
    def run():
        sys.argv = [os.path.abspath(script), *arguments]
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
        return 0

    return _completed(run)


def nanguard(*arguments):
    return _completed(lambda: main(list(map(str, arguments))))


def _completed(run):
    """Afterwards, what it imported from this folder and what it registered are forgotten."""
    out, err, registry = io.StringIO(), io.StringIO(), dict(gym.registry)
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(sys, "argv", ["nanguard"])
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(sys, "dont_write_bytecode", True)  # an edit may come within the second
        patch.setattr(os, "environ", dict(os.environ))
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        said = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        modules = set(sys.modules)
        try:
            code = run()
        finally:
            gym.registry.clear()
            gym.registry.update(registry)
            linecache.clearcache()
            for name in set(sys.modules) - modules:
                if str(vars(sys.modules[name]).get("__file__")).startswith(os.getcwd()):
                    del sys.modules[name]
    err.writelines(f"{warning.message}\n" for warning in said)
    return subprocess.CompletedProcess([], code, out.getvalue(), err.getvalue())
