import os

import pytest
from hypothesis import HealthCheck, settings

from .isolation import keep_ray_local

keep_ray_local()
os.environ["SDL_VIDEODRIVER"] = "dummy"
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
