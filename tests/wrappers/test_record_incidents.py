import numpy as np
import pytest
from gymnasium.spaces import Box

import nanguard_env as ng

from ..helpers import Scripted, bad, episode, files, incidents


def make():
    return Scripted({2: {**bad(), "reward": 3.0}}, action_space=Box(0, 10, (2,)))


@pytest.mark.parametrize(
    ("normalize", "env_action"), [(ng.NormalizeAction, [5, 10]), (None, [0, 1])]
)
def test_a_stack_composed_by_hand_records_and_replays(normalize, env_action):
    env = ng.RecordIncidents(ng.CheckFinite(normalize(make()) if normalize else make()))
    episode(env, np.float32([0, 1]))
    (incident,) = incidents()
    assert (incident.action.tolist(), incident.env_action.tolist()) == ([0, 1], env_action)
    assert (incident.step, incident.reward) == (2, 3.0)
    again = make()
    assert ng.replay(incident, again).reproduced
    assert again.received[0].tolist() == env_action


def test_it_needs_a_check_beneath_it():
    with pytest.raises(ValueError, match="needs a CheckFinite"):
        ng.RecordIncidents(make())


def test_the_folder_is_fixed_at_construction_and_made_at_the_first_incident(tmp_path, monkeypatch):
    env = ng.guard(make())
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    episode(env)
    assert len(files(tmp_path / "nanguard_incidents")) == 1
