"""These tests run within `nanguard run`, which tests/run/test_inside.py starts for them."""

import json

import pytest

from nanguard_env import ledger
from nanguard_env.run import hooks, reasons


@pytest.fixture(autouse=True)
def run_with_a_ledger_of_its_own(tmp_path, tmp_path_factory, monkeypatch):
    assert ledger.folder is not None, "Start these with `nanguard run -m pytest`."
    monkeypatch.setattr(ledger, "folder", str(tmp_path_factory.mktemp("ledger")))
    monkeypatch.setattr(ledger, "_pages", {})
    reasons.tell.cache_clear()
    for part in ("options", "learner"):
        folder = {"record_dir": str(tmp_path / "nanguard_incidents")}
        monkeypatch.setitem(hooks.settings, part, hooks.settings[part] | folder)
    monkeypatch.setenv("NANGUARD_RUN", json.dumps(hooks.settings | {"folder": ledger.folder}))
