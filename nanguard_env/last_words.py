"""Sees to it that a run which dies of bad numbers gets a verdict. It hooks nothing of Python's."""

import atexit
import importlib
import sys
from typing import Any


def install() -> None:
    """For a script, and for a notebook."""
    atexit.register(_after_script)
    if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
        shell.events.register("post_run_cell", _after_cell)


def may_be_of_numbers(error: object) -> bool:
    """Whether it is an error of a class that bad numbers can raise."""
    others = OSError | LookupError | ImportError | NameError | AttributeError | TypeError
    return isinstance(error, Exception) and not isinstance(error, others)


def _after_script() -> None:
    error = getattr(sys, "last_value", None)
    top = getattr(error, "__traceback__", None)
    # pytest and Python's prompt keep an error there too, and go on.
    has_ended_run = top and top.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    if has_ended_run and not hasattr(sys, "ps1"):
        _explain(error)


def _after_cell(result: Any) -> None:
    _explain(getattr(result, "error_in_exec", None))


def _explain(error: object) -> None:
    if may_be_of_numbers(error):
        importlib.import_module(f"{__package__}.death.at_exit").explain(error)
