"""Keeps RLlib's scores honest: the return of clean episodes, and what spoils an evaluation."""

import math
from collections.abc import Callable
from typing import Any

from ...core.guard import Guard, find_guard
from ...recovery import messages
from ...stack import is_batch

_CLEAN_RETURN = "episode_return_clean_mean"
_UNGUARDED = (
    "The evaluation env is not guarded, so the score comes from another env than the one that the "
    "model trains on. Call guard_config after config.evaluation(...)."
)


class Scores:
    """Hears of each episode that ends on one env runner. `tell` takes a warning for the driver."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._told: set[str] = set()
        self._counts: dict[Guard, tuple[int, int]] = {}  # cut and bridged, at its last episode

    def on_episode_end(self, runner: Any, episode: Any, env_index: int, **given: Any) -> None:
        """`given` has RLlib's other arguments, which differ between its two API stacks."""
        base_env, config = given.get("base_env"), runner.config
        envs = base_env.get_sub_environments() if base_env else getattr(given["env"], "envs", ())
        if env_index not in range(len(envs)) or is_batch(envs[env_index]):
            return  # they are in workers, or natively batched
        env = envs[env_index]
        guard = find_guard(env) or find_guard(getattr(env, "unwrapped", None))
        if guard is None:
            return self._warn_if_evaluating(config, _UNGUARDED)
        stats, before = guard.stats(), self._counts.get(guard, (0, 0))
        now = self._counts[guard] = stats["cut"], stats["bridged"]
        if now[0] > before[0]:
            self._warn_if_evaluating(config, messages.CUT_IN_SCORE.format(clean=_CLEAN_RETURN))
        if now != before or isinstance(episode, Exception):
            return
        if base_env:  # this stack adds the suffix
            episode.custom_metrics[_CLEAN_RETURN.removesuffix("_mean")] = episode.total_reward
        else:
            chunks = [*(given.get("prev_episode_chunks") or ()), episode]
            share = config.metrics_num_episodes_for_smoothing / (config.num_env_runners or 1)
            paid = sum(chunk.get_return() for chunk in chunks)
            given["metrics_logger"].log_value(_CLEAN_RETURN, paid, window=max(math.ceil(share), 1))

    def _warn_if_evaluating(self, config: Any, message: str) -> None:
        if config.in_evaluation and message not in self._told:
            self._told.add(message)
            self._tell(message)
