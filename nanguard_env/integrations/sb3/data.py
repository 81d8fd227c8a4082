"""What an SB3 model learns from, as its networks see it."""

from typing import Any

import numpy as np

_MAX_ELEMENTS = 5_000_000  # of one field's observations, from which only the latest are read


def data_of(model: Any) -> dict[str, Any]:
    """Rows of "observation" and "reward"; nothing while the buffer is empty."""
    buffer = getattr(model, "replay_buffer", None) or getattr(model, "rollout_buffer", None)
    if buffer is None or not (steps := buffer.buffer_size if buffer.full else buffer.pos):
        return {}

    def rows(stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        flat, end = stored.reshape(-1, *shape), (buffer.pos or steps) * buffer.n_envs
        if flat.size > _MAX_ELEMENTS:
            return flat[max(end - max(_MAX_ELEMENTS // flat[0].size, 1), 0) : end]
        return flat[: steps * buffer.n_envs]

    observations: Any
    if isinstance(buffer.observations, dict):
        shapes = buffer.obs_shape
        observations = {key: rows(one, shapes[key]) for key, one in buffer.observations.items()}
    else:
        observations = rows(buffer.observations, buffer.obs_shape)
    rewards, normalizer = rows(buffer.rewards, ()), model.get_vec_normalize_env()
    if normalizer is not None and hasattr(model, "replay_buffer"):  # which keeps raw values
        with np.errstate(all="ignore"):
            observations = normalizer.normalize_obs(observations)
            rewards = normalizer.normalize_reward(rewards)
    return {"observation": observations, "reward": rewards}


def thinned(observations: Any, count: int, earlier: Any = None) -> Any:
    """About `count` of the rows, evenly spread, or made up from an `earlier` result if too few.

    It draws from no generator.
    """
    if isinstance(observations, dict):
        rows = min(map(len, observations.values()))
        parts = observations.items()
        return {key: thinned(one[-rows:], count, earlier and earlier[key]) for key, one in parts}
    if earlier is not None and len(observations) < count:
        return np.concatenate([earlier, observations])[-count:]
    return observations[:: max(len(observations) // count, 1)].copy()
