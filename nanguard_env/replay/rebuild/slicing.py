"""Chooses the statements of a script that a name depends on."""

import ast
import builtins
import copy
import math
import re
from collections.abc import Collection
from typing import Any

from ...errors import NanGuardError
from .statements import Statement, assigned_in, is_main_test, names_in, statements_of

_REGISTERING = {"register", "register_envs"}
_SEEDING = {"seed", "manual_seed"}
_SETTING_UP = {"chdir", "seterr", "set_default_dtype", "use"}
_MAKING = {"make", "make_vec", "make_vec_env"}
_STARTING = {"guard", "learn", "train", "step"}
_HARMLESS = _REGISTERING | _SEEDING | {*dir(builtins), "items", "format"} - {"open", "exec", "eval"}
_CHANCE = re.compile(r"time|now|getpid|uuid4|default_rng|rand(n|int|om)?|normal|uniform|choice")


class Slicer:
    """One script's statements. The `recorded` globals can stand in for what must not be run."""

    def __init__(self, source: bytes, file: str, recorded: Collection[str] = ()) -> None:
        self._tree, self._file, self._recorded = ast.parse(source, file), file, recorded
        self._all = statements_of(self._tree)
        self._imported = {name for one in self._all if one.is_import for name in one.binds}
        starts = (one.node.lineno for one in self._all if one.calls & _STARTING)
        self._training_line = next(starts, math.inf)

    @property
    def import_level(self) -> int:
        """How many packages its relative imports reach up through."""
        imports = (node for node in ast.walk(self._tree) if isinstance(node, ast.ImportFrom))
        return max((node.level for node in imports), default=0)

    def defines_class(self, name: str) -> bool:
        return any(name in one.binds and type(one.node) is ast.ClassDef for one in self._all)

    def unsteady_names(self) -> set[str]:
        """Those that training assigns to, and those that come from the clock or from chance."""
        late = [one for one in self._all if one.in_main or self._is_late(one)]
        late += [one for one in self._all if any(map(_CHANCE.fullmatch, one.calls))]
        declared = (node.names for node in ast.walk(self._tree) if isinstance(node, ast.Global))
        return set().union(*declared, *(assigned_in(one.node) | one.changes for one in late))

    def choose(self, name: str | None) -> tuple[list[Statement], set[Statement]]:
        """What to run for a name, or for None an id. And which of that may fail with no harm."""
        required = self._closure(self._suppliers(name, name) if name else [], name)
        for one in self._all:
            if one in required and (calls := self._unsafe_calls(one, name)):
                raise NanGuardError(
                    f"{name} depends on `{ast.unparse(one.node).splitlines()[0]}` at "
                    f"{self._file}:{one.node.lineno}, which calls {min(calls)}(). Replay and "
                    "check run nothing that may train, save or delete. Move what the env needs "
                    "into a statement of its own, or into a module that the script imports."
                )
        names = {name or ""}.union(*(one.reads for one in required))
        in_main = [one for used in names for one in self._suppliers(used, name, with_main=True)]
        optional: set[Statement] = set()
        for one in {*in_main, *self._set_up(required, wants_ids=name is None)} - required:
            needed = self._closure([one], name)
            optional |= set() if any(self._unsafe_calls(o, name) for o in needed) else needed
        return [one for one in self._all if one in required | optional], optional - required

    def module_of(self, chosen: list[Statement], optional: set[Statement]) -> ast.Module:
        """The script with only those statements, each still in the blocks that matter to it."""
        kept = {one.node: one in optional for one in chosen}
        reads = set().union(*(one.reads for one in chosen))
        return ast.fix_missing_locations(ast.Module(_pruned(self._tree.body, kept, reads), []))

    def _is_late(self, one: Statement) -> bool:
        return one.node.lineno >= self._training_line

    def _unsafe_calls(self, one: Statement, target: str | None) -> set[str]:
        """What has made the env may go on to train on it, in code that we cannot see."""
        return one.forbidden | (set() if target in one.binds else one.calls & {target, "guard"})

    def _suppliers(self, name: str, target: str | None, with_main: bool = False) -> list[Statement]:
        """Those that bind or change it. Once it has a value, what training does to it is left."""
        found = [one for one in self._all if name in one.binds]
        if name not in self._imported:
            changers = (one for one in self._all if name in one.changes and one not in found)
            found += [one for one in changers if not one.calls & {target, *_MAKING}]
        made = next((o.node.lineno for o in self._all if target in o.calls), math.inf)
        laters = [lambda one: one.node.lineno >= min(made, self._training_line)]
        if not with_main:
            laters.append(lambda one: one.in_main)
        for is_later in laters:
            if any(name in one.binds and not is_later(one) for one in found):
                found = [one for one in found if not is_later(one)]
        if name in self._recorded and name != target:
            found = [one for one in found if not self._unsafe_calls(one, target)]
        return found

    def _closure(self, first: list[Statement], target: str | None) -> set[Statement]:
        chosen, names, queue = set[Statement](), set[str](), list(first)
        for one in queue:
            if one in chosen:
                continue
            chosen.add(one)
            reads = set(one.reads)
            for condition in one.conditions:
                needs, binds = names_in(condition)
                reads |= needs if isinstance(condition, ast.expr) or binds & one.reads else set()
            for name in reads - names:
                queue += self._suppliers(name, target)
            names |= reads
        return chosen

    def _set_up(self, required: set[Statement], wants_ids: bool) -> list[Statement]:
        """Those that act through a library: paths, settings, seeds and registrations."""
        reads = set().union(*(one.reads for one in required))
        nodes = [node for one in required for node in ast.walk(one.node)]
        wants_ids |= any(getattr(n, "attr", getattr(n, "id", "")) in _MAKING for n in nodes)
        last_computed = max((one.node.lineno for one in required if one.calls), default=0)
        all_reads = set().union(*(one.reads for one in self._all))

        def sets_up(one: Statement) -> bool:
            if one.is_import:  # any import may register an id, and an unused one is there to act
                is_future = getattr(one.node, "module", "") == "__future__"
                return wants_ids or is_future or not one.binds & all_reads
            is_compound = one.own_calls or isinstance(one.node, ast.For | ast.While)
            if self._is_late(one) or one.calls & _MAKING:
                return False
            if is_compound and one.calls - one.own_calls - _HARMLESS:
                return False
            if one.calls & {"makedirs", "mkdir"}:
                return not one.binds and bool(one.reads & reads - self._imported)
            if one.calls & _REGISTERING:
                return wants_ids
            if one.calls & _SEEDING:
                return not one.binds and one.node.lineno < last_computed
            libraries = self._imported & {*reads, "sys", "os"}
            is_setting = one.calls & _SETTING_UP and isinstance(one.node, ast.Expr)
            return bool(one.changes & libraries or (is_setting and one.reads & self._imported))

        return list(filter(sets_up, self._all))


def _pruned(body: list[Any], kept: dict[ast.stmt, bool], reads: set[str]) -> list[ast.stmt]:
    def pruned(block: list[Any]) -> list[ast.stmt]:
        return _pruned(block, kept, reads)

    left: list[ast.stmt] = []
    for node in body:
        if node in kept:
            left.append(_forgiving(node) if kept[node] else node)
            continue
        if not isinstance(node, ast.If | ast.With | ast.Try):
            continue
        node = copy.copy(node)
        node.body = pruned(node.body)
        if isinstance(node, ast.With):
            node.items = [item for item in node.items if names_in(item)[1] & reads]
            left += [node] if node.items and node.body else node.body
            continue
        node.orelse = pruned(node.orelse)
        if is_main_test(node):
            left += node.orelse + node.body
        elif isinstance(node, ast.If) and (node.body or node.orelse):
            node.body = node.body or [ast.Pass()]
            left.append(node)
        elif isinstance(node, ast.Try):
            node.finalbody, handlers = pruned(node.finalbody), list(map(copy.copy, node.handlers))
            for handler in handlers:
                handler.body = pruned(handler.body) or [ast.Pass()]
            node.handlers = handlers
            left += [node] if node.body and handlers else node.body + node.orelse + node.finalbody
    return left


def _forgiving(node: ast.stmt) -> ast.stmt:
    if getattr(node, "module", "") == "__future__":
        return node
    wrapper: Any = ast.parse("try: pass\nexcept (Exception, SystemExit): pass").body[0]
    wrapper.body = [node]
    return wrapper
