"""What a source file defines, as checksums that ignore comments, layout and Python's version."""

import ast
import functools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..user_code import parsed

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_WITHOUT_EFFECT = {"annotation", "returns", "type_comment", "kind", "ctx", "simple"}


class Import(NamedTuple):
    """Where an imported name comes from. With no `name`, it is the module itself."""

    module: str
    level: int
    name: str | None


class Definition(NamedTuple):
    """All the statements of one scope that give a name its value."""

    checksum: int
    reads: frozenset[str]  # the names that it takes from the scopes around it
    attributes: frozenset[str]
    inner: "Scope"  # the members of a class, or what a function defines
    is_class: bool
    is_function: bool
    imports: list[Import]


Scope = dict[str, Definition]


@functools.lru_cache(256)
def definitions_in(source: str) -> Scope:
    """Those at the top level. The name `*` has the imports of that form."""
    try:
        return _scope(parsed(source))
    except RecursionError:  # a long sum parses, and is still too deep for us
        return {}


def _scope(node: ast.AST) -> Scope:
    by_name: dict[str, list[Any]] = {}
    for statement in _statements(node):
        for name in _targets(statement):
            by_name.setdefault(name, []).append(statement)
    return {name: _definition(name, statements) for name, statements in by_name.items()}


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        has_block = hasattr(child, "body") or isinstance(child, ast.Match)
        if isinstance(child, ast.stmt) and (isinstance(child, DEFINITIONS) or not has_block):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _statements(child)


def _targets(statement: ast.stmt) -> set[str]:
    """The names that it binds or changes."""
    if isinstance(statement, DEFINITIONS):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return set(map(_bound_by, statement.names))
    changed = [n for n in ast.walk(statement) if type(getattr(n, "ctx", None)) is ast.Store]
    match statement:
        case ast.Expr(ast.Call(ast.Attribute() as method)):  # such as `CONFIG.update(...)`
            changed.append(method)
    return set(map(root_name, changed)) - {""}


def root_name(node: ast.AST) -> str:
    """The variable that `a.b[c]` begins with, if any."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", "")


def _bound_by(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _definition(name: str, statements: list[Any]) -> Definition:
    imports = [
        Import(alias.name, 0, None)
        if isinstance(one, ast.Import)
        else Import(one.module or "", one.level, alias.name)
        for one in statements
        if isinstance(one, ast.Import | ast.ImportFrom)
        for alias in one.names
        if _bound_by(alias) == name
    ]
    inner: Scope = {}
    parts: list[Any] = []
    for one in () if imports else statements:  # a call of a library defines nothing
        is_class = isinstance(one, ast.ClassDef)
        if is_class or (isinstance(one, _FUNCTIONS) and _has_definitions(one)):
            inner |= _scope(one)
        parts += [*one.bases, *one.keywords, *one.decorator_list] if is_class else [one]
    is_class = any(isinstance(one, ast.ClassDef) for one in statements)
    checksum = zlib.crc32(ascii((_canonical(parts), is_class and sorted(inner))).encode())
    walks = [list(ast.walk(part)) for part in parts]
    reads = frozenset().union(*map(_reads, walks))
    attributes = frozenset(n.attr for nodes in walks for n in nodes if isinstance(n, ast.Attribute))
    is_function = any(isinstance(one, _FUNCTIONS) for one in statements)
    return Definition(checksum, reads, attributes, inner, is_class, is_function, imports)


def _has_definitions(function: ast.AST) -> bool:
    return any(isinstance(one, DEFINITIONS) for one in _statements(function))


def _reads(nodes: list[ast.AST]) -> set[str]:
    """Those of a statement, which is the first of its nodes."""
    loaded, own, declared = set[str](), set[str](), set[str]()
    for node in nodes:
        if isinstance(node, ast.Name):
            (loaded if isinstance(node.ctx, ast.Load) else own).add(node.id)
        elif isinstance(node, ast.arg):
            own.add(node.arg)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            declared.update(node.names)
    return loaded - (own - declared) if isinstance(nodes[0], _FUNCTIONS) else loaded


def _canonical(node: object) -> object:
    if isinstance(node, list):
        return [_canonical(one) for one in node if not _is_filler(one)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _canonical(value) for name, value in ast.iter_fields(node)}
    present = [
        (k, v) for k, v in fields.items() if k not in _WITHOUT_EFFECT and v not in (None, [])
    ]
    return type(node).__name__, present


def _is_filler(node: object) -> bool:
    """A docstring, `pass`, or the empty text that some Pythons put into an f-string."""
    match node:
        case ast.Expr(ast.Constant()) | ast.Pass() | ast.Constant(""):
            return True
    return False
