"""What each top-level statement of a script reads, binds and changes."""

import ast
import dataclasses
import dis
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ...capture import TRAINING_CALLS, called_names
from ...capture.syntax import DEFINITIONS, root_name

_NEVER_RUN = TRAINING_CALLS | {"step", "run", "save", "system", "rmtree"}
_MUTATING = re.compile(
    r"append|extend|insert|update|add|setdefault|pop|sort|reverse|clear|fill|fit|eval|seed|to"
    r"|add_\w+|set_\w+|load\w*|read\w*|register\w*|\w*[a-z]_"
)
_MUTATING_ARGUMENT = {"setattr", "shuffle", "copyto", "fill_diagonal"}


@dataclasses.dataclass(eq=False)
class Statement:
    """A simple statement, a definition or a loop, with the blocks that it is in."""

    node: ast.stmt
    conditions: tuple[ast.AST, ...]  # the test of each `if`, and the items of each `with`
    in_main: bool  # under `if __name__ == "__main__"`
    reads: set[str] = dataclasses.field(default_factory=set)
    binds: set[str] = dataclasses.field(default_factory=set)
    changes: set[str] = dataclasses.field(default_factory=set)
    calls: set[str] = dataclasses.field(default_factory=set)  # when it runs, however deep
    own_calls: set[str] = dataclasses.field(default_factory=set)  # those that the script defines

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    @property
    def forbidden(self) -> set[str]:
        """The calls in it that may train, save or delete."""
        return self.calls & _NEVER_RUN


def statements_of(tree: ast.Module) -> list[Statement]:
    """In order. This splits `import a, b` in the tree, so that either can be left out."""
    found = list(_flatten(tree.body, (), False))
    functions = _functions(tree)
    for statement in found:
        node = statement.node
        statement.reads, statement.binds = names_in(node)
        if isinstance(node, DEFINITIONS):
            continue
        statement.changes, statement.calls = _changed(node), _called(node)
        while new := (statement.calls & set(functions)) - statement.own_calls:
            statement.own_calls |= new
            for function in (one for name in new for one in functions[name]):
                statement.calls |= _called(function)
                statement.changes |= _changed(function) & names_in(function)[0]
                statement.changes |= _changed_through(function, node)
                statement.binds |= {n for g in _all(function, ast.Global) for n in g.names}
    return found


def _functions(tree: ast.Module) -> dict[str, list[ast.FunctionDef]]:
    """What calling a name may run: any function or method of that name, or a class's `__init__`."""
    found: dict[str, list[ast.FunctionDef]] = {}
    for scope in [tree, *_all(tree, ast.ClassDef | ast.If | ast.Try)]:
        for one in (node for node in scope.body if isinstance(node, ast.FunctionDef)):
            name = getattr(scope, "name", "") if one.name == "__init__" else one.name
            found.setdefault(name, []).append(one)
    return found


def _changed_through(function: ast.FunctionDef, statement: ast.stmt) -> set[str]:
    """The variables that the statement passes to the function, for it to change in place."""
    changed, roots = _changed(function), set()
    for call in _all(statement, ast.Call):
        if getattr(call.func, "id", "") == function.name:
            names = (parameter.arg for parameter in function.args.args)
            given = list(zip(names, call.args, strict=False))
            given += ((keyword.arg, keyword.value) for keyword in call.keywords)
            roots |= {root_name(value) for name, value in given if name in changed}
    return roots - {""}


def is_main_test(node: ast.AST) -> bool:
    """Whether it is `if __name__ == "__main__":`."""
    test = ast.unparse(node.test) if isinstance(node, ast.If) else ""
    return test in ("__name__ == '__main__'", "'__main__' == __name__")


def names_in(node: Any) -> tuple[set[str], set[str]]:
    """The globals that it reads, now or when it is called, and those that it binds."""
    if isinstance(node, ast.withitem):
        bound = _all(node.optional_vars, ast.Name) if node.optional_vars else []
        return names_in(node.context_expr)[0], {name.id for name in bound}
    body = [ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.expr) else node]
    return _names(compile(ast.Module(body, []), "", "exec", dont_inherit=True))


def assigned_in(node: ast.AST) -> set[str]:
    """The names and attributes that it assigns to."""
    targets = [one for one in _all(node, ast.Name | ast.Attribute) if type(one.ctx) is ast.Store]
    return {getattr(one, "attr", None) or one.id for one in targets}


def _names(code: CodeType) -> tuple[set[str], set[str]]:
    reads, binds = set[str](), set[str]()
    for step in dis.get_instructions(code):
        is_unbound = step.opname == "LOAD_NAME" and step.argval not in binds
        if is_unbound or step.opname == "LOAD_GLOBAL":
            reads.add(step.argval)
        elif step.opname in ("STORE_NAME", "STORE_GLOBAL"):
            binds.add(step.argval)
        elif isinstance(step.argval, CodeType):
            reads |= _names(step.argval)[0]
    return reads, binds


def _flatten(body: list[ast.stmt], conditions: tuple[Any, ...], main: bool) -> Iterator[Statement]:
    body[:] = [part for node in body for part in _split(node)]
    for node in body:
        if isinstance(node, ast.If):
            is_main = is_main_test(node)
            inner = conditions if is_main else (*conditions, node.test)
            yield from _flatten(node.body, inner, main or is_main)
            yield from _flatten(node.orelse, inner, main)
        elif isinstance(node, ast.With):
            yield from _flatten(node.body, (*conditions, *node.items), main)
        elif isinstance(node, ast.Try):
            for block in (node.body, *(h.body for h in node.handlers), node.orelse, node.finalbody):
                yield from _flatten(block, conditions, main)
        else:
            yield Statement(node, conditions, main)


def _split(node: ast.stmt) -> list[ast.stmt]:
    if isinstance(node, ast.Import):
        return [ast.copy_location(ast.Import([name]), node) for name in node.names]
    if isinstance(node, ast.ImportFrom):
        parts = (ast.ImportFrom(node.module, [name], node.level) for name in node.names)
        return [ast.copy_location(part, node) for part in parts]
    return [node]


def _called(node: ast.AST) -> set[str]:
    """A lambda is not called yet, and NumPy's `save` goes through `open`, which is made safe."""
    if isinstance(node, ast.Lambda):
        return set()
    own = called_names(ast.Call(node.func, [], [])) if isinstance(node, ast.Call) else set()
    if isinstance(node, ast.Call) and root_name(node.func) in ("np", "numpy"):
        own -= {"save"}
    return own.union(*map(_called, ast.iter_child_nodes(node)))


def _changed(node: ast.AST) -> set[str]:
    """The variables whose objects it changes in place."""
    parts = _all(node, ast.Attribute | ast.Subscript)
    roots = {root_name(part) for part in parts if not isinstance(part.ctx, ast.Load)}
    for call in (one.value for one in _all(node, ast.Expr) if isinstance(one.value, ast.Call)):
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        in_place = any(keyword.arg == "inplace" for keyword in call.keywords)
        if name in _MUTATING_ARGUMENT and call.args:
            roots.add(root_name(call.args[0]))
        elif isinstance(call.func, ast.Attribute) and (in_place or _MUTATING.fullmatch(name)):
            roots.add(root_name(call.func))
    return roots - {""}


def _all(node: ast.AST, kind: Any) -> list[Any]:
    return [one for one in ast.walk(node) if isinstance(one, kind)]
