import functools
import itertools
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import NanGuardError, warn
from ..faults import advice
from ..faults.masks import NO_MASK
from ..faults.options import Options
from ..faults.referee import Referee
from ..faults.seat import Seat, Turn
from ..faults.simulator import MujocoAlarm
from ..incidents.journal import FAULTY, Journal
from ..incidents.recipe import layers
from ..spaces.actions import Rescale
from ..spaces.bounds import FLOAT32_MAX, MAX_MAGNITUDE
from ..spaces.fields import for_field
from ..spaces.frozen import NONE
from .base import ActionLayer, GuardLayer, true_action_space
from .normalize_action import NormalizeAction

CHECK_OPTIONS = (
    "on_fault",
    "max_magnitude",
    "fill",
    "fault_reward",
    "fault_budget",
    "recover_from",
    "check_masks",
)
_FLOATS, _INTS = frozenset({float, np.float64, np.float32}), frozenset({int, np.int64})
_BELONG_ABOVE = {
    "Monitor",
    "NormalizeObservation",
    "NormalizeReward",
    "RecordEpisodeStatistics",
    "VecMonitor",
    "VecNormalize",
}


class CheckFinite(GuardLayer):
    """Checks actions, observations, rewards and masks, and recovers from a fault or raises.

    >>> import gymnasium as gym
    >>> broken = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: float("nan"))
    >>> env = CheckFinite(broken, on_fault="raise")
    >>> _ = env.reset(seed=0)
    >>> env.step(0)
    Traceback (most recent call last):
    nanguard_env.NanGuardError: The env returned NaN in reward at step 1. ...
    """

    def __init__(
        self,
        env: gym.Env,
        *,
        on_fault: str = "recover",
        max_magnitude: Any = MAX_MAGNITUDE,
        fill: Any = None,
        fault_reward: float | str = "auto",
        fault_budget: float | None = 0.5,
        recover_from: Any = (),
        check_masks: bool = True,
    ) -> None:
        given = locals()
        options = Options(**{name: given[name] for name in CHECK_OPTIONS})
        options.require_known_fields([env.observation_space], [env.action_space])
        super().__init__(env, options.pick(*CHECK_OPTIONS))
        warn_of_wrappers_beneath(env)
        self._referee = Referee(options)
        if has_time_limit(env):
            self._referee.endless_at = -1
        self._journal: Journal | None = None
        self._seat = seat = Seat(env.observation_space, env.action_space, options)
        seat.to_env = functools.partial(_env_action, self._action_layers())
        self._screen_action, self._screen = seat.actions.screen, seat.observations.screen
        # An action inside [-1, 1] needs neither our screen nor the clip of the layer beneath.
        self._rescale: Rescale | None = None
        if type(env) is NormalizeAction:
            self._normalized_env, box = env.env, true_action_space(env.env)
            self._rescale = Rescale("action", box) if isinstance(box, gym.spaces.Box) else None
        self._max_reward = min(for_field(max_magnitude, "reward", MAX_MAGNITUDE), FLOAT32_MAX)
        self._ask_mask = mask_method(env) if seat.mask_rule else None
        self._is_maskable = seat.mask_rule is not None
        self._has_masks = bool(self._ask_mask or seat.observed_masks)
        self._alarm, self._may_have_alarm = MujocoAlarm.find(env.unwrapped), True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        (turn,) = self._referee.start(functools.partial(self._reset_once, options), seed)
        return turn.observation, turn.info

    def step(self, action: Any) -> Any:
        referee, seat, journal = self._referee, self._seat, self._journal
        referee.step += 1
        if journal is not None and journal.watching:
            journal.before_step()
        rescale, env = self._rescale, self.env
        if rescale is not None and (sent := rescale.screen(action)) is not None:
            action, env = rescale.convert(action), self._normalized_env
        elif (sent := self._screen_action(action)) is None:
            action, sent, refused = referee.vet(seat, action, referee.step)
            if refused is not None:
                return self._conclude(refused)
        try:
            result: tuple[Any, ...] = env.step(action)
            observation, reward, terminated, truncated, info = result
            ended = terminated or truncated
            mask = NO_MASK if self._ask_mask is None or ended else self._ask_mask()
        except (NanGuardError, gym.error.ResetNeeded):
            raise
        except Exception as error:
            return self._conclude(referee.crashed(seat, sent, error, referee.step))
        if referee.step == referee.endless_at:
            referee.warn_of_endless_episode()

        # The healthy case, spelled out because it is nearly all that the guard ever costs.
        alarms = None if self._alarm is None else self._alarm.faults()
        seen = self._screen(observation)
        is_plain = type(reward) in _FLOATS or (type(reward) in _INTS and -(2**62) < reward < 2**62)
        if seen is not None and is_plain and not alarms:
            pay = float(reward)
            looks_at_masks = self._has_masks or (self._is_maskable and info)
            if abs(pay) <= self._max_reward and not (
                looks_at_masks and not ended and seat.mask_faults(observation, info, mask)
            ):
                seat.last_good, seat.streak = seen, 0
                referee.earn(seat, pay)
                if journal is not None:
                    journal.add(sent, seen, pay, ended)
                return result
        turn = Turn(
            seat, referee.step, observation, reward, terminated, truncated, info, sent, mask
        )
        return self._conclude(referee.examine(turn, alarms))

    def _nanguard_stats(self) -> dict[str, Any]:
        return self._referee.stats()

    def _action_layers(self) -> list[ActionLayer]:
        return list(itertools.takewhile(lambda w: isinstance(w, ActionLayer), layers(self.env)))

    def _guarded_env(self) -> gym.Env:
        return [self, *self._action_layers()][-1].env

    def _reset_once(self, options: Any, seed: Any) -> list[Turn]:
        referee, seat = self._referee, self._seat
        seat.begin_episode()
        if self._journal is not None:
            self._journal.begin(seed, options)
        try:
            observation, info = self.env.reset(seed=seed, options=options)
            mask = NO_MASK if self._ask_mask is None else self._ask_mask()
        except NanGuardError:
            raise
        except Exception as error:
            turn = referee.crashed(seat, NONE, error, 0)
        else:
            if self._may_have_alarm:  # a reset may load a new model, or the first
                self._alarm = MujocoAlarm.find(self.env.unwrapped)
                self._may_have_alarm = self._alarm is not None
            alarms = None if self._alarm is None else self._alarm.faults()
            turn = referee.examine(Turn(seat, 0, observation, info=info, mask=mask), alarms)
        self._log(turn)
        return [turn]

    def _conclude(self, turn: Turn) -> Any:
        self._log(turn)
        if turn.faults and self._referee.settle([turn]):
            turn.truncated = True
        return turn.observation, turn.reward, turn.terminated, turn.truncated, turn.info

    def _log(self, turn: Turn) -> None:
        if self._journal is not None:
            ended = FAULTY if turn.faults else turn.ended
            self._journal.add(turn.action, turn.seen, turn.logged_reward, ended)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._alarm = None  # it was a view of the original's memory; reset finds the copy's


def find_check(env: Any) -> CheckFinite | None:
    return next((layer for layer in layers(env) if isinstance(layer, CheckFinite)), None)


def mask_method(env: Any) -> Any:
    for layer in layers(env):
        if not isinstance(layer, GuardLayer) and callable(getattr(layer, "action_masks", None)):
            return layer.action_masks
    return None


def has_time_limit(env: Any) -> bool:
    return any(isinstance(layer, gym.wrappers.TimeLimit) for layer in layers(env))


def warn_of_wrappers_beneath(env: Any) -> None:
    for layer in layers(env):
        if type(layer).__name__ in _BELONG_ABOVE:
            warn(advice.belongs_above(type(layer).__name__))


def _env_action(action_layers: list[ActionLayer], action: Any) -> Any:
    for layer in action_layers:
        action = layer.action(action)
    return action
