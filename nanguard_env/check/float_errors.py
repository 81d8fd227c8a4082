"""Float errors whose result the env never returns, but which decide whether an episode ends."""

import ast
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..faults import FLAGS
from ..origin import float_errors
from ..stack import local_sub_envs
from ..user_code import UserCode, block_around, parsed_file

Lines = tuple[tuple[str, int], ...]  # of the user's calls, from the one that erred outwards
_HANDLES = re.compile(r"where|select|nan\w+|isnan|isinf|isfinite|fm(in|ax)|masked_invalid")


class FloatError(NamedTuple):
    """The first at one place."""

    what: str  # as NumPy calls it, such as "invalid value"
    lines: Lines
    strategy: str
    step: int


class FloatErrors:
    """Collects those that NumPy would warn of, in episodes that had no fault."""

    def __init__(self, env: object) -> None:
        self._is_users = functools.cache(UserCode(env, *local_sub_envs(env)).__contains__)
        self.when = "", 0  # the strategy and the step
        self._episode: dict[Lines, FloatError] = {}
        self._first_by_lines: dict[Lines, FloatError] = {}
        self._with_faults: set[Lines] = set()

    def during(self, function: Callable[..., Any], *args: object) -> Any:
        """Call it, and listen."""
        return float_errors.call(self._hear, function, args, {})

    def end_episode(self, had_fault: bool) -> None:
        if had_fault:
            self._with_faults.update(self._episode)
        self._first_by_lines, self._episode = self._episode | self._first_by_lines, {}

    def deciding(self) -> Iterator[tuple[FloatError, str]]:
        """Each whose result flows into a flag, with that flag."""
        for lines, error in self._first_by_lines.items():
            if lines not in self._with_faults and (flag := _decided_flag(lines)):
                yield error, flag

    def _hear(self, message: str, frames: float_errors.Frames) -> None:
        lines = []
        for frame, line in frames:
            if self._is_users(frame.f_code.co_filename):
                lines.append((frame.f_code.co_filename, line))
                if frame.f_code.co_name in ("step", "step_wait"):
                    what = message.partition(" encountered")[0]
                    self._episode.setdefault(
                        tuple(lines), FloatError(what, tuple(lines), *self.when)
                    )
                    return


def _decided_flag(lines: Lines) -> str | None:
    """Follows the result through the source: by names, by `if`s, and by returns to the caller."""
    flow, is_returned = _Flow(set(), "", 0), True
    for file, line in lines:
        if (function := block_around(ast.FunctionDef, file, line, line)) is None:
            return None
        attributes = {name for name in flow.names if "." in name}
        flow = _Flow(attributes, file, line if is_returned else 0)
        flow.follow(function.body, line, False)
        if flow.is_handled:
            return None
        is_returned = flow.is_returned
    return flow.flag


class _Flow:
    def __init__(self, names: set[str], file: str, line: int) -> None:
        self.names, self._file, self._line = names, file, line
        self.is_returned = self.is_handled = False
        self.flag: str | None = None

    def follow(self, statements: list[Any], start: int, is_chosen: bool) -> None:
        """`is_chosen` says that the result decides whether these run."""
        for one in (one for one in statements if one.end_lineno >= start):
            if isinstance(one, ast.Assign | ast.AugAssign | ast.AnnAssign) and one.value:
                targets = one.targets if isinstance(one, ast.Assign) else [one.target]
                parts = [part for whole in targets for part in getattr(whole, "elts", [whole])]
                if self._holds(one.value) or is_chosen:
                    self.names |= set(map(_name, parts))
                elif isinstance(one, ast.Assign):
                    self.names -= set(map(ast.unparse, parts))
            elif isinstance(one, ast.Return) and one.value:
                self.is_returned |= self._holds(one.value) or is_chosen
                for flag, part in zip(FLAGS, getattr(one.value, "elts", [])[2:-1], strict=False):
                    is_set = is_chosen and getattr(part, "value", None) is True
                    self.flag = self.flag or (flag if is_set or self._holds(part) else None)
                if isinstance(one.value, ast.Call):
                    self.flag = self.flag or self._flag_of_helper(one.value)
            elif hasattr(one, "body") and not isinstance(one, ast.FunctionDef):
                chooses = is_chosen or (hasattr(one, "test") and self._holds(one.test))
                before = set(self.names)
                for branch in (one.body, getattr(one, "orelse", [])):
                    self.follow(branch, start, chooses)
                    self.names |= before  # the branch may not run

    def _flag_of_helper(self, call: ast.Call) -> str | None:
        """For `return self.finish(reward, fell)`, where that method makes the step's result."""
        name = _name(call.func).removeprefix("self.")
        nodes = ast.walk(parsed_file(self._file))
        found = [one for one in nodes if isinstance(one, ast.FunctionDef) and one.name == name]
        if len(found) != 1 or found[0].lineno <= call.lineno <= (found[0].end_lineno or 0):
            return None
        parameters = [one.arg for one in found[0].args.args if one.arg != "self"]
        given = dict(zip(parameters, call.args, strict=False))
        given |= {one.arg: one.value for one in call.keywords if one.arg}
        names = {name for name, value in given.items() if self._holds(value)}
        inner = _Flow(names | {name for name in self.names if "." in name}, "", 0)
        inner.follow(found[0].body, 0, False)
        return None if inner.is_handled else inner.flag

    def _holds(self, node: Any) -> bool:
        calls = (one for one in ast.walk(node) if isinstance(one, ast.Call))
        handlers = (one for one in calls if _HANDLES.fullmatch(_name(one.func).rpartition(".")[2]))
        self.is_handled |= any(map(self._mentions, handlers))
        return self._mentions(node)

    def _mentions(self, node: Any) -> bool:
        for one in ast.walk(node):
            if isinstance(one, ast.Name | ast.Attribute) and ast.unparse(one) in self.names:
                return True
            if isinstance(one, ast.Call | ast.BinOp) and one.lineno == self._line:
                return True
        return False


def _name(node: ast.expr) -> str:
    return _name(node.value) if isinstance(node, ast.Subscript) else ast.unparse(node)
