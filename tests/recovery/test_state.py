import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanguard_env.recovery import AgentState, BatchReturns


def one_state_a_row(rows):
    states = [AgentState() for _ in range(3)]
    for step in rows:
        for state, (reward, begins) in zip(states, step, strict=True):
            state.accept(None, reward)
            if begins:
                state.begin_episode()
    return min(s.worst_reward for s in states), min(s.worst_return for s in states)


def one_for_the_batch(rows):
    returns = BatchReturns(3)
    for step in rows:
        returns.accept([reward for reward, _ in step])
        for row in np.flatnonzero([begins for _, begins in step]):
            returns.begin_episode(row)
    return returns.worst()[:2]


@pytest.mark.parametrize("worst_of", [one_state_a_row, one_for_the_batch])
@given(st.lists(st.tuples(*[st.tuples(st.integers(-9, 9), st.booleans())] * 3), max_size=20))
def test_the_worst_reward_and_running_return_are_at_most_zero(worst_of, rows):
    rewards, returns = [0], [0]
    for column in zip(*rows, strict=True):
        episode = []
        for reward, begins in column:
            episode.append(reward)
            rewards.append(reward)
            returns.append(sum(episode))
            episode = [] if begins else episode
    assert worst_of(rows) == (min(rewards), min(returns))
