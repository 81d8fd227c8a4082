"""What other libraries' wrappers do, where we cannot observe that."""

import gymnasium as gym

# These write files or open windows.
RECORDERS = {"HumanRendering", "RecordVideo"}

# These change no value.
ONLOOKERS = RECORDERS | {"Monitor", "OrderEnforcing", "PassiveEnvChecker"}
ONLOOKERS |= {"RecordEpisodeStatistics", "RenderCollection"}

# These cannot make a NaN of finite values.
NO_ARITHMETIC = ONLOOKERS | {"DummyVecEnv", "SyncVectorEnv", "VecMonitor", "VecCheckNan"}
NO_ARITHMETIC |= {"VecFrameStack", "FrameStackObservation", "FlattenObservation", "TimeLimit"}
NO_ARITHMETIC |= {"VecTransposeImage", "ActionMasker"}
NO_ARITHMETIC |= {"ClampAction", "NormalizeAction", "ClampObservation", "RecordIncidents"}

# These keep statistics, which one NaN spoils for good, so they belong above the guard.
KEEP_STATISTICS = {"NormalizeObservation", "NormalizeReward", "RecordEpisodeStatistics"}
KEEP_STATISTICS |= {"Sb3VecEnvWrapper", "VecMonitor", "VecNormalize"}

_STATELESS_MODULES = "vectorize_", "array_conversion", "numpy_to_torch", "jax_to_"


def is_stateless(wrapper: gym.vector.VectorWrapper) -> bool:
    """Whether it keeps nothing about a row, so that one row can be reset through it."""
    package, _, module = type(wrapper).__module__.rpartition(".")
    return package == "gymnasium.wrappers.vector" and module.startswith(_STATELESS_MODULES)
