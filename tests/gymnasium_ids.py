import gymnasium as gym

_FAMILIES = ("classic_control", "toy_text", "mujoco")


def _runs_here(spec):
    """The others need JAX, Box2D or the retired mujoco-py."""
    family = str(spec.entry_point).removeprefix("gymnasium.envs.").partition(".")[0]
    return family in _FAMILIES and (
        family != "mujoco" or (spec.version >= 4 and spec.id != "Pusher-v4")
    )


HEALTHY_IDS = [env_id for env_id, spec in gym.registry.items() if _runs_here(spec)]
