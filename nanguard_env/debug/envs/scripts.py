import contextlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from ...core.guard import Guard
from ...errors import NanGuardError
from ...stack import is_env

_TRAINERS = ("ray.rllib.", "ray.tune.", "sb3_contrib.", "stable_baselines3.")


class _TrainingBegan(BaseException):
    pass


def run_script(path: Path) -> ModuleType:
    """Import a script. If it has no `__main__` test, stop it where it starts to train."""
    if not path.is_file():
        raise NanGuardError(f"There is no script {path}.")
    path = path.resolve()
    loaded = sys.modules.get(path.stem)
    if loaded is not None and Path(getattr(loaded, "__file__", None) or "").resolve() == path:
        return loaded
    name = path.stem if loaded is None else f"_script_{path.stem}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # as for `python script.py`
    argv, tracer = sys.argv, sys.gettrace()
    sys.argv = [str(path)]
    sys.settrace(_stop_at_training)
    try:
        with contextlib.suppress(_TrainingBegan):
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.settrace(tracer)
        sys.argv = argv
    return module


def _stop_at_training(frame: FrameType, event: str, argument: object) -> None:
    name = frame.f_code.co_name
    if name in ("learn", "train", "fit", "run", "build_algo"):
        began = str(frame.f_globals.get("__name__")).startswith(_TRAINERS)
    elif name == "step" and is_env(frame.f_locals.get("self")):
        callers = (caller.frame for caller in inspect.stack(0))  # an env may step as it is built
        building = (f.f_locals.get("self") for f in callers if f.f_code.co_name == "__init__")
        began = not any(map(is_env, building))
    else:  # a guard's reset could write an incident
        began = name == "reset" and isinstance(frame.f_locals.get("self"), Guard)
    if began:
        raise _TrainingBegan
