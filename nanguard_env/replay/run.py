"""`replay`: run an incident again, and say truthfully what came of it."""

import functools
import re
from collections.abc import Iterator
from os import PathLike
from typing import Any

from ..capture.arguments import is_stored
from ..errors import NanGuardError
from ..incidents import Incident, Recording, env_target, is_local, load, quoted, replay_data
from ..origin import Origin
from . import version_1
from .attempt import Attempt, attempt
from .comparison import Comparison
from .isolation import isolated
from .locate import Locator
from .plans import Start, starts, with_outside_changes
from .player import Plan, Player, Progress, options_of, with_outlier_limit
from .rebuild import recipes as rebuild
from .rebuild.recipes import CannotRebuild
from .rebuild.sources import EnvSource, source_for
from .states import States, listed
from .verdict import ReplayResult, deciding, impossible, verdict


def replay(
    path: str | PathLike[str] | Incident,
    env: object = None,
    *,
    locate: bool = True,
    allow_outside: bool = False,
) -> ReplayResult:
    """Run an incident again. `env` is an env, a factory or a name; by default the file says.

    With `locate`, a fault that comes again is traced to the line that made it. With
    `allow_outside`, the env may start processes, connect to servers and write where it likes.
    """
    incident = path if isinstance(path, Incident) else load(path)
    with isolated(allow_outside):
        return Replay(incident, env, allow_outside=allow_outside).run(locate)


class Replay:
    """One incident on one env, by default the file's own. Run it `isolated`."""

    def __init__(
        self,
        incident: Incident,
        env: object = None,
        given: dict[str, Any] | None = None,
        progress: Progress | None = None,
        allow_outside: bool = False,
    ) -> None:
        self._incident, self._env, self._given, self._progress = incident, env, given, progress
        recipe, self._recorded = replay_data(incident)
        self._recipe: dict[str, Any] = recipe | {"is_trusted": allow_outside or is_local(incident)}
        self._source: EnvSource
        self._states: States | None = None
        self._comparison: Comparison | version_1.NoComparison = version_1.NoComparison()
        self._lacks: list[str] = []
        self.recording: Recording
        self.plan = Plan(0)  # that of the attempt that decided the outcome
        self.locator: Locator | None = None

    def run(self, locate: bool) -> ReplayResult:
        """Replay it, and with `locate` trace the fault if it comes again."""
        result = self._outcome(locate)
        is_played = isinstance(self._recorded, Recording)
        if is_played and not result.reproduced and (withheld := self._incident.withheld):
            result.message += (
                f" The file lacks text that stayed on the machine that recorded it: "
                f"{listed(withheld)}. There, `nanguard export` writes a whole file."
            )
        return result

    def _outcome(self, locate: bool) -> ReplayResult:
        if self._incident.fault.side == "learner":
            return impossible("the fault was in the learner, and the env had no part in it")
        if isinstance(self._recorded, str):
            return impossible(self._recorded)
        try:
            self.recording = recording = with_outlier_limit(self._recorded, self._incident.fault)
            _ = options_of(recording), recording.marks_by_call  # so that damage shows here
            self._states = States(recording.states) if recording.states else None
            if self._states:
                self._recipe = {**self._recipe, "globals": self._states.globals_at_birth()}
        except Exception as error:
            raise NanGuardError(f"{self._incident.path} is damaged ({error}).") from None
        env: Any = self._env
        is_source = isinstance(env, EnvSource)
        try:
            self._source = env if is_source else source_for(env, None, self._given, self._recipe)
            return self._run(locate)
        except CannotRebuild as why:
            way_out = "Write a function that returns the env, and pass --env train.py:make_env"
            if env is None and (target := env_target(self._recipe)):
                way_out = f"Pass --env {quoted(target)}"
            reason = str(why)
            if folders := rebuild.refused_folders(self._recipe):
                reason += f". The incident names the folder {folders[0]}. {rebuild.UNTRUSTED}"
            is_told = "--arg" in reason or "--allow-outside" in reason
            return impossible(reason if is_told else f"{reason}. {way_out} (in Python, env=)")

    def player(self, stage: str, plan: Plan | None = None) -> Player:
        """For a new env. `stage` says what it is played for."""
        progress = functools.partial(self._progress, stage) if self._progress else None
        observer = self._incident.fault.agent
        return Player(self._source, self.recording, observer, plan or self.plan, progress)

    def _run(self, locate: bool) -> ReplayResult:
        attempts, more = list[Attempt](), self._attempts()
        for one in more:
            attempts.append(one)
            if one.reproduced:
                break
        best = deciding(attempts)
        self.plan = best.plan
        if not best.again:
            self._require_the_recorded_env(best)
            if not self.recording.is_whole:
                return impossible("a reset option or an action held what the file does not")
            self._try_recorded_values(best)
        result = verdict(self._incident, attempts, self._comparison)
        result.message += f" But {self._lacking}." if self._lacks else ""
        keywords, links = rebuild.stored_keywords(self._recipe), self._recipe.get("links", {})
        recorded = [name for name, value in keywords.items() if is_stored(value) or name in links]
        names = [name for name in recorded if name not in self._source.given]
        if best.again and names and self._source.uses_recorded_arguments:
            target = env_target(self._recipe)
            others = f"--arg, or --env {quoted(target)}" if target else "--arg or --env"
            result.message += (
                f" The env got the recorded {listed(names)}. For others, pass {others}."
            )
        if best.again and locate:
            result.origin = self._locate(best, more)
        return result

    def _attempts(self) -> Iterator[Attempt]:
        """One for each start. Where the run set attributes within the episode, the best of many."""
        is_proven = False
        for start in self._starts():
            if start.has_bad_values and is_proven:
                return
            first = self._attempt(start.plan, start.doubt)
            tries = []
            if self._states and not first.reproduced:
                for plan in with_outside_changes(start, first, self.recording, self._states):
                    tries.append(self._attempt(plan, start.doubt))
                    if tries[-1].reproduced:
                        break
            one = deciding([*tries, first] if first.again or not tries else tries)
            is_proven |= one.is_clean and not one.doubt and bool(self._comparison.changes)
            yield one

    def _starts(self) -> Iterator[Start]:
        if not self._states:
            return version_1.starts(self.recording, self._source)
        self._comparison = Comparison(self._incident, self._states, self._source)
        return starts(self.recording, self._states, self._comparison)

    def _attempt(self, plan: Plan, doubt: str) -> Attempt:
        source, recipe = self._source, self._recipe
        with self.player("Replaying", plan) as player:
            self._lacks = rebuild.lacking_wrappers(player.env, recipe)
            if not source.uses_recorded_arguments:
                self._lacks += rebuild.lacking_arguments(player.env, recipe, source.uses_defaults)
            made = attempt(player, self._incident, self.recording, doubt)
        made.missed = made.missed + self._comparison.not_restored(made.at_end)
        return made

    @property
    def _lacking(self) -> str:
        return f"this env lacks {', '.join(self._lacks)} of the recorded one"

    def _try_recorded_values(self, best: Attempt) -> None:
        """Other values are no fix, if the fault stays away with the recorded ones too."""
        comparison, (start, values) = self._comparison, (best.plan.start, best.plan.values)
        if comparison.to_try and best.is_clean:
            plan = Plan(start, values | {start: comparison.to_try | values.get(start, {})})
            if not self._attempt(plan, best.doubt).again:
                comparison.changes = []

    def _require_the_recorded_env(self, best: Attempt) -> None:
        """That the fault stayed away proves nothing, if we had to guess at the env."""
        source, recipe, comparison = self._source, self._recipe, self._comparison
        is_guess = source.uses_recorded_arguments and not rebuild.has_exact_arguments(recipe)
        is_off = comparison.has_other_arguments or best.missed
        lacks_text = source.uses_recorded_arguments and rebuild.lacks_text(recipe, source.given)
        if lacks_text or (is_guess and is_off and not source.given):
            raise CannotRebuild(
                "the file does not have all the arguments that the env was built with, and the "
                "default ones do not give the fault"
            )
        is_chosen = source.given or not (source.uses_defaults or source.uses_recorded_arguments)
        if self._lacks and not is_chosen:  # in a function, the change may be the fix
            raise CannotRebuild(f"{self._lacking}, and does not give the fault")

    def _locate(self, best: Attempt, more: Iterator[Attempt]) -> Origin:
        """A bad value that replay put into the env was made before the plan's start."""
        assert best.again
        players = functools.partial(self.player, "Tracing", best.plan)
        self.locator = Locator(players, self.recording, best.plan.start, best.again)
        origin = self.locator.locate()
        names = set(re.findall(r"\w+", origin.attribute or "")[1:])
        if origin.kind != "data" or not names & best.changed:
            return origin
        if earlier := next((one for one in more if one.reproduced), None):
            return self._locate(earlier, more)
        explanation = (
            f"Cannot tell which line made it. It was in {origin.attribute}, and got there from "
            "outside the env, or before the oldest step that can be replayed."
        )
        return Origin("unknown", explanation, attribute=origin.attribute, index=origin.index)
