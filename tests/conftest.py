import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from nanguard_env.origin import float_errors
from nanguard_env.recovery import summary

from .isolation import keep_ray_local

keep_ray_local()
os.environ.update(SDL_VIDEODRIVER="dummy", WANDB_MODE="disabled")
os.environ.update(RAY_worker_niceness="0")  # or other tests starve Ray's workers
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def run_of_its_own():
    """Or the next test would inherit a summary, and a learner that listens to NumPy."""
    yield
    summary.tell()
    float_errors._log.lasting.clear()
    float_errors.stop(None)


@pytest.fixture(autouse=True)
def torch_as_new():
    """The first `torch.compile` turns validation off, and a test may end during a trace."""
    if torch := sys.modules.get("torch"):
        torch.distributions.Distribution.set_default_validate_args(True)
    yield
    if torch and (tracer := torch.utils._python_dispatch._get_current_dispatch_mode()):
        tracer.allowance.end()
        torch.zeros(1)
