"""The callback speaks for the guards in a SubprocVecEnv's workers, so that a bug is told once."""

from pathlib import Path
from typing import Any

from ...batch.sub_envs import unreachable
from ...incidents.command import list_command
from ...recovery import Inbox, Stats
from ...stack import has_workers, innermost

_ASK = "_nanguard_news"


class Workers:
    """From now until `release`, they keep their warnings and their summary for this."""

    def __init__(self, env: Any) -> None:
        self._batch = innermost(env) if has_workers(env) and env.has_attr(_ASK) else None
        self._inbox = Inbox()
        self.notes: Stats = {}  # for the summary
        if self._batch is not None:  # an env for evaluation may have the same bugs
            Inbox.current = self._inbox
        self.read()

    def read(self, stays_quiet: bool = True) -> None:
        """Warn of what is new to the run."""
        if self._batch is None or unreachable(self._batch):
            return
        for letters in self._batch.env_method(_ASK, stays_quiet):
            for news in letters:
                self.notes["places"] = self._inbox.places
                if news.path is not None:
                    self.notes["listing"] = list_command(Path(news.path).parent)
                self._inbox.read(news)

    def release(self) -> None:
        """They speak for themselves again."""
        Inbox.current = None
        self.read(stays_quiet=False)
