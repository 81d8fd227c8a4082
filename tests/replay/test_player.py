import nanguard_env as ng
from nanguard_env.incidents import replay_data
from nanguard_env.replay.player import Player
from nanguard_env.replay.rebuild.sources import source_for

from ..helpers import Scripted, bad, episode, incidents


def test_it_plays_any_slice_of_a_recording_on_a_fresh_env_and_closes_that():
    env = ng.guard(Scripted({2: {**bad(), "in_episodes": [2]}}, length=3))
    episode(env), episode(env)
    recording, closed = replay_data(incidents()[0])[1], []

    class Changed(Scripted):
        def close(self):
            closed.append(self.resets)

    def played(calls):
        source = source_for(lambda: Changed({1: {"reward": 5.0}, 2: bad()}, length=3))
        with Player(source, recording) as player:
            return [(one.call.step, one.matches, len(one.faults)) for one in player.play(calls)]

    last_episode = [(0, True, 0), (1, False, 0), (2, True, 1)]
    assert played(recording[recording.last_reset :]) == last_episode
    assert played(recording[:]) == [(None, True, faults) for faults in (0, 0, 1, 0)] + last_episode
    assert closed == [1, 2]
