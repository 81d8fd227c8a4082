"""The guard for one env."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import gymnasium as gym
import numpy as np

from ..faults import ABSENT, Inspection, MujocoAlarm, StepCheck, Transition
from ..faults.numbers import NumbersCheck
from ..options import Options
from ..recovery import Listener, Stats
from ..spaces import ActionMap, Rescale, unpack_as
from ..stack import as_keywords, innermost, mask_method, reward_space
from ..values import FLOAT_ERRORS, Packed, quietly
from ..values.tensors import PLAIN_TYPES, has_tensors
from .express import MAX_BYTES, MAX_STEPS, Express, Model
from .guard import Guard, Limits
from .monitor import mended_info, monitor_in

StepResult = tuple[Any, Any, Any, Any, Any]
_EXPRESS_PAUSE = 16  # steps, after an opening in which it has passed none


class EnvGuard(Guard):
    """The guard for one env. It maps actions of `space` with `to_env`, as the `layers` would."""

    env: gym.Env

    def __init__(
        self, env: gym.Env, options: Options, space: gym.Space, to_env: ActionMap, layers: list[str]
    ) -> None:
        super().__init__(env, options, Limits())
        self.action_layers = layers
        self._check = check = StepCheck(
            env.observation_space, space, to_env, options, paid=reward_space(env)
        )
        self._state, self._is_known = self._states[None], False  # until a reward has fitted
        self._screen_action, self._convert = check.action.screen, to_env
        if isinstance(to_env, Rescale):  # an action inside [-1, 1] needs no other screen, or clip
            self._screen_action, self._convert = to_env.screen, to_env.convert
        self._reset_lacks = _lacking_parameters(env.reset, "seed", "options")
        self._ask_mask = mask_method(env) if check.masks.enabled else None
        self._alarm, self._may_have_alarm = MujocoAlarm.find(innermost(env), env.unwrapped), True
        self.express = self._new_express()
        self._until_express, self._is_express_open = 0.0, False

    def reset(self, seed: int | None, options: object, **keywords: object) -> tuple[Any, Any]:
        """Reset the env, until that is clean."""

        def attempt(seed: int | None) -> list[Inspection]:
            return [self._reset_once({"seed": seed, "options": options, **keywords})]

        self._catch_up()
        (first,) = self._reset(attempt, seed, options, keywords)
        return first.observation, self.review_reset(first.info)

    def step(self, action: Any, *args: object, **keywords: object) -> StepResult:
        """Step the env, whatever the forms of its values. A healthy step makes no transition."""
        if self._is_express_open:
            self._catch_up()
        step: Callable[[Any], StepResult] = self.env.step
        self._step += 1
        if args or keywords or self.trace.is_on:
            step = self._step_with(args, keywords)
        journal, check = self._journal, self._check
        if journal is not None and journal.watching:
            journal.keep_snapshots()
        screen_action, convert = self._screen_action, self._convert
        is_in_tensors = type(action) not in PLAIN_TYPES and has_tensors(action)
        if not is_in_tensors and (sent := screen_action(action)) is not None:
            is_plain = True
            try:
                action = convert(action)
            except FLOAT_ERRORS:
                action = quietly(convert)(action)
        else:
            is_plain = False
            filled, sent, refused = check.inspect_action(action, self._step)
            if refused:
                return self._recover(sent, refused[0])
            given, action = action, check.to_env(filled)
            if is_in_tensors:
                action = self.own_types.action(given, action, check.to_env)
        try:
            result = _, _, terminated, truncated, _ = step(action)
            ended = bool(terminated or truncated)
            mask = ABSENT if self._ask_mask is None or ended else self._ask_mask()
        except Exception as error:
            return self._recover(sent, self._crash(sent, error))
        return self._judge(sent, result, ended, mask, is_plain)

    def take_over(self, sent: Packed, result: Any = None, error: Any = None) -> StepResult:
        """Finish a step that the express has made, and cannot pass."""
        self._catch_up()
        self._step += 1
        if error is not None:
            return self._recover(sent, self._crash(sent, error))
        return self._judge(sent, result, bool(result[2] or result[3]), ABSENT, False)

    def stats(self) -> Stats:
        counts = super().stats()
        counts["steps"] += len(self.express.rows) if self.express else 0
        return counts

    def listen_alone(self, listener: Listener) -> None:
        """Such a listener may read the journal after any step."""
        super().listen_alone(listener)
        self._catch_up()
        self._until_express = math.inf

    def checked_rewards(self, compute_reward: Callable[..., Any]) -> Callable[..., Any]:
        """The env's `compute_reward`, under the guard if this is a goal env."""
        if not self._check.has_goals:
            return compute_reward
        return functools.partial(self._compute_reward, compute_reward)

    def _compute_reward(self, compute: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        return self.relabelled(self._check, compute(*args, **keywords), args)

    def action_spaces(self) -> list[gym.Space]:
        return [self._check.acted]

    def unpack_action(self, action: Packed) -> Any:
        return unpack_as(self._check.acted, action)

    def _judge(
        self, sent: Packed, result: StepResult, ended: bool, mask: object, is_plain: bool
    ) -> StepResult:
        """Screen what the env has answered. `is_plain` is for an action that needed no care."""
        observation, reward, terminated, truncated, info = result
        check, journal = self._check, self._journal
        if self._step == self._endless_at:
            self._warn_of_endless_episode()
        alarm = "" if self._alarm is None else self._alarm.read()
        if check.fills:
            observation, reward = check.observation.fill(observation), check.fill_reward(reward)
        seen = check.observation.screen(observation)
        pay: Any = reward
        if type(pay) is not float or not abs(pay) <= check.reward.screen_limit:  # spares a call
            pay = check.screen_reward(reward)
        if ended:  # as it is for a flag that is NaN
            is_bad: object = terminated != terminated or truncated != truncated
        else:
            masks = check.masks
            may_be_masked = masks.enabled and (mask is not ABSENT or masks.observed or info)
            is_bad = may_be_masked and masks.faults(observation, info, mask)
        if seen is None or pay is None or alarm or is_bad or not self._is_known:
            raw = Transition(self._step, *result, sent, mask, alarm)
            return self._recover(sent, check.inspect(raw))
        self._state.accept(seen, pay)
        if check.objectives is not None:
            self._state.accept_objectives(check.objectives_in(reward))
        if journal is not None:
            journal.add(sent, seen, pay, ended)
        self._until_express -= 1
        if self._until_express < 0 and is_plain and self.express is not None:
            self._open_express(self.express, sent, seen)
        return (observation, reward, terminated, truncated, info) if check.fills else result

    def _new_express(self) -> Express | None:
        check = self._check
        is_flat = all(isinstance(one, NumbersCheck) for one in (check.observation, check.action))
        if not (is_flat and check.observed.shape) or check.objectives or self._ask_mask:
            return None
        size = math.prod(check.observed.shape) * np.dtype(check.observed.dtype).itemsize
        express = Express(self, check, self._convert)
        return express if size <= MAX_BYTES and _takes_only_an_action(self.env.step) else None

    def _open_express(self, express: Express, sent: Packed, seen: Packed) -> None:
        """It must stop before the next step at which anything else is due."""
        self._until_express = _EXPRESS_PAUSE
        room = MAX_STEPS if self._journal is None else min(MAX_STEPS, self._journal.room())
        if self._step < self._endless_at:
            room = min(room, self._endless_at - self._step - 1)
        if not room or self.trace.is_on:
            return
        check: Any = self._check
        action_limit = 1.0 if isinstance(check.to_env, Rescale) else check.action.screen_limit
        limits = action_limit, check.observation.screen_limit, check.reward.screen_limit
        alarm = None if self._alarm is None else self._alarm.memory
        self.trace.on_start, self._is_express_open = express.stop, True
        express.open(Model(sent[0], seen[0], limits), alarm, room)

    def _catch_up(self) -> None:
        """Close the express, and take in the steps that it has passed."""
        self._is_express_open = False
        if self.express is None or (steps := self.express.close()) is None:
            return
        self._until_express = 0
        latest = steps.model.observation, steps.observations[-1]
        self._step += len(steps.rewards)
        self._state.accept_all(latest, steps.rewards)
        cast(NumbersCheck, self._check.observation).note_passed(latest)
        if self._journal is not None:
            self._journal.add_all(steps.model[:2], *steps[1:])

    def _crash(self, sent: Packed, error: Exception) -> Inspection:
        return self._crashed(self._check, Transition(self._step, action=sent), error)

    def _step_with(self, args: tuple[object, ...], keywords: dict[str, object]) -> Any:
        """The env's step, with arguments of its own besides the action, or under the trace."""
        if args:
            _, *named = as_keywords(self.env, "step", (None, *args)).items()
            keywords = dict(named) | keywords
        if self._journal is not None and keywords:
            self._journal.keep_keywords(keywords)
        return functools.partial(self.traced(self.env.step), **keywords)

    def _recover(self, sent: Packed, found: Inspection) -> StepResult:
        (one,), response = self._conclude([found], sent)
        self._is_known = None in self._shapes.paid
        truncated = response == "cut" or one.truncated
        info = one.info
        if (monitor := monitor_in(self.env)) is not None:
            info = mended_info(monitor, found.raw, one, response == "cut")
        return one.observation, one.reward, one.terminated, truncated, info

    def _reset_once(self, given: dict[str, Any]) -> Inspection:
        try:
            for name in self._reset_lacks:
                if given[name] is None:
                    del given[name]
            returned: Any = self.traced(self.env.reset)(**given)
            if not isinstance(returned, (tuple, list)):
                raise TypeError("reset() returned one value")
            observation, info = returned
            mask = ABSENT if self._ask_mask is None else self._ask_mask()
        except Exception as error:
            return self._crashed(self._check, Transition(0), error)
        if self._may_have_alarm:  # a reset may load a new model, or the first
            self._alarm = MujocoAlarm.find(innermost(self.env), self.env.unwrapped)
            self._may_have_alarm = self._alarm is not None
        alarm = "" if self._alarm is None else self._alarm.read()
        return self._check.inspect(Transition(0, observation, info=info, mask=mask, alarm=alarm))


def _parameters(method: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(method).parameters
    except ValueError:  # compiled code need not say, and so may take anything
        return inspect.signature(lambda *args, **keywords: None).parameters


def _takes_only_an_action(step: Callable[..., object]) -> bool:
    kinds = [one.kind for one in _parameters(step).values()]
    return len(kinds) == 1 and kinds[0] <= inspect.Parameter.POSITIONAL_OR_KEYWORD


def _lacking_parameters(method: Callable[..., object], *names: str) -> list[str]:
    """A trainer that leaves them out works with an env that does not take them."""
    parameters = _parameters(method)
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return [] if takes_any else [name for name in names if name not in parameters]
