"""The driver's part in a guarded RLlib run: it tells the user what the other parts have sent."""

import contextlib
import functools
import operator
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any

from ray.rllib.algorithms import Algorithm

from ...death import verdict
from ...errors import NanGuardError, warn
from ...incidents import Folder
from ...incidents.command import list_command
from ...patches import replaced
from ...recovery import Inbox, News, Stats, summary
from .mailbox import Mailbox


class Driver:
    """`is_due` says when to look for letters, and `figures` gives those of the whole run."""

    def __init__(
        self,
        algorithm: Algorithm,
        mailbox: Mailbox,
        folder: Folder,
        is_due: Callable[[], bool],
        figures: Callable[[], Stats],
    ) -> None:
        self._mailbox, self._folder, self._figures = mailbox, folder, figures
        self._latest: Stats = {}
        self.inbox = Inbox()
        self._paths: dict[str, str] = {}  # of the copies, by those on the sender's node
        training_step, cleanup = algorithm.training_step, algorithm.cleanup

        # No callback runs when a training step fails, and RLlib's error has lost our message.
        @functools.wraps(training_step)
        def guarded_training_step() -> Any:
            try:
                result = training_step()
            except Exception as error:
                self.read_letters()
                if (death := verdict.look(error)) is not None:  # as of a learner in this process
                    death.env = figures()
                    self.inbox.read(News(verdict.message(death), verdict.TOPIC))
                raise
            if is_due():
                self.read_letters()
            return result

        @functools.wraps(cleanup)
        def cleanup_with_summary() -> None:
            if summary.forget(self._latest):
                summary.tell(self._latest)
            patches.close()
            cleanup()

        patches = contextlib.ExitStack()
        patches.enter_context(replaced(algorithm, "training_step", guarded_training_step))
        patches.enter_context(replaced(algorithm, "cleanup", cleanup_with_summary))

    def report(self) -> Stats:
        """The figures for a result."""
        self.read_letters()
        figures = self._figures()
        self._latest.update(figures, places=self.inbox.places)
        if figures["incidents"]:
            self._latest["listing"] = list_command(self._folder.directory)
        if figures["faults"] or figures["outliers"] or figures.get("skipped"):
            summary.owe(self._latest)
        return figures

    def read_letters(self) -> None:
        """Copy their incidents here, and warn or raise as they ask."""
        letters = self._mailbox.take()
        for letter in letters:
            if "data" in letter:
                name = PureWindowsPath(letter["path"]).name  # which knows both separators
                write = operator.methodcaller("write", letter["data"])
                if here := self._folder.put(name, write, replaces=letter["path"] in self._paths):
                    self._paths[letter["path"]] = here
                    if "private" in letter:
                        self._folder.keep_private(*letter["private"])
        for letter in sorted(letters, key=lambda letter: letter["fatal"]):
            news, message = letter["news"], self._with_own_paths(letter["message"])
            if letter["fatal"]:
                raise NanGuardError(message)
            if news is not None:
                self.inbox.read(news._replace(text=self._with_own_paths(news.text)))
            elif message:
                warn(message)

    def _with_own_paths(self, text: str) -> str:
        for there, here in self._paths.items():
            text = text.replace(there, here)
        return text
