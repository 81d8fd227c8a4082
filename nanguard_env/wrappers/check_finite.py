"""The wrapper that holds the guard of one env."""

from typing import Any

import gymnasium as gym

from .. import options as opt
from ..core.single import EnvGuard, StepResult
from ..options import CHECK_OPTIONS, MAX_MAGNITUDE, Options
from ..recovery import News, Stats
from ..spaces import ActionMap, require_known_fields, unchanged
from ..stack import as_keywords
from .base import GuardLayer
from .clamp_action import ClampAction
from .normalize_action import NormalizeAction


class CheckFinite(GuardLayer):
    """Checks actions, observations, rewards and masks, and recovers from a fault or raises.

    >>> import gymnasium as gym
    >>> broken = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: float("nan"))
    >>> env = CheckFinite(broken, on_fault="raise")
    >>> _ = env.reset(seed=0)
    >>> env.step(0)
    Traceback (most recent call last):
    nanguard_env.NanGuardError: The env returned NaN in reward at step 1...
    """

    _guard: EnvGuard = None  # type: ignore[assignment]  # so that it stays on this layer

    def __init__(
        self,
        env: gym.Env,
        *,
        on_fault: opt.OnFault = "recover",
        max_magnitude: opt.Magnitude = MAX_MAGNITUDE,
        fill: opt.Fill = None,
        fault_reward: opt.FaultReward = "auto",
        fault_budget: float | None = 0.5,
        recover_from: opt.Exceptions = (),
        check_masks: bool = True,
        annotate_info: opt.AnnotateInfo = True,
        on_outlier: opt.OnOutlier = "warn",
        trace: bool = True,
    ) -> None:
        given = locals()
        options = Options(**{name: given[name] for name in CHECK_OPTIONS})
        require_known_fields(options, [env.observation_space], [env.action_space])
        super().__init__(env, options.pick(*CHECK_OPTIONS))
        # The guard does the work of our action wrappers, so that it reads an action only once.
        beneath: Any = env
        maps: dict[str, ActionMap] = {}
        while type(beneath) in (NormalizeAction, ClampAction):
            maps[type(beneath).__name__], beneath = beneath._to_env, beneath.env  # noqa: SLF001
        # Rescaling clips too, so it leaves nothing to do for a clamp on either side of it.
        to_env = maps.get("NormalizeAction") or maps.get("ClampAction", unchanged)
        self._guard = EnvGuard(beneath, options, env.action_space, to_env, list(maps))
        self._pass_steps_to(self._guard.express or self._guard, CheckFinite)

    def reset(self, *args: object, seed: Any = None, options: Any = None, **keywords: Any) -> Any:
        """Reset the env, and again if what it returns is faulty."""
        named = as_keywords(self.env, "reset", args) if args else {}
        return self._guard.reset(**{"seed": seed, "options": options, **named}, **keywords)

    def step(self, action: object, *args: object, **keywords: Any) -> StepResult:
        """Check the action, step the env, and check and repair what it returns."""
        return self._guard.step(action, *args, **keywords)

    @property
    def compute_reward(self) -> Any:
        """That of a goal env, whose rewards for HER's goals are checked too."""
        return self._guard.checked_rewards(self.env.get_wrapper_attr("compute_reward"))

    def close(self, *args: object, **keywords: object) -> None:
        """Close the env, after a summary of its faults if it had any."""
        self._guard.close()
        super().close(*args, **keywords)

    def _nanguard_stats(self) -> Stats:
        """`stats` calls this by name, in a worker process."""
        return self._guard.stats()

    def _nanguard_news(self, stays_quiet: bool) -> list[News]:
        """So does a callback that speaks for the whole run."""
        return self._guard.take_news(stays_quiet)
