"""Recompiles the user's functions so that they report each operation to a tracer.

A trace function sees only lines, and NumPy's error state misses Python floats and fires on
harmless branches. Seeing each operation with its operands has neither problem. The functions
still do the operations themselves, in their own frames.
"""

import ast
import contextlib
import copy
import dataclasses
import functools
import gc
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, Literal

from ...user_code import UserCode

SiteKind = Literal["arithmetic", "matmul", "call", "index", "attribute", "constant", "store"]
_HOOKS = "<the tracer>"  # a constant that is swapped for the tracer after compiling
_IN_PLACE = {ast.Add: "iadd", ast.Sub: "isub", ast.Mult: "imul", ast.Div: "itruediv"}
_IN_PLACE |= {ast.FloorDiv: "ifloordiv", ast.Mod: "imod", ast.Pow: "ipow", ast.MatMult: "imatmul"}


@dataclasses.dataclass(frozen=True)
class Site:
    """One operation in the user's source."""

    kind: SiteKind
    file: str
    line: int
    text: str

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


SITES: list[Site] = []  # of all that was compiled: reporting code names a site by its index


class Instrumenter:
    """Compiles a reporting twin of each of the user's functions, and swaps it in."""

    def __init__(self, hooks: object, user_code: UserCode, limit: float) -> None:
        """Literals beyond `limit` are reported, too."""
        self._hooks, self._limit = hooks, limit
        self._compiled = functools.cache(self._compile)
        self._is_users = functools.cache(user_code.__contains__)

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """While this lasts, the user's functions run their reporting form."""
        functions = [thing for thing in gc.get_objects() if type(thing) is FunctionType]
        originals = [(f, f.__code__) for f in functions if self._is_users(f.__code__.co_filename)]
        try:
            for function, code in originals:
                function.__code__ = self._twin(code) or code
            yield
        finally:
            for function, code in originals:
                function.__code__ = code

    def _twin(self, code: CodeType) -> CodeType | None:
        twins = self._compiled(code.co_filename).get(_identity(code), [])
        return twins[0] if len(twins) == 1 else None

    def _compile(self, file: str) -> dict[object, list[CodeType]]:
        twins: dict[object, list[CodeType]] = {}
        linecache.checkcache(file)
        try:
            code = _reporting_code(file, "".join(linecache.getlines(file)), self._limit)
        except (SyntaxError, ValueError, RecursionError):
            return twins
        for twin in _nested(self._bind(code)):
            twins.setdefault(_identity(twin), []).append(twin)
        return twins

    def _bind(self, code: CodeType) -> CodeType:
        def bound(constant: object) -> object:
            if isinstance(constant, CodeType):
                return self._bind(constant)
            return self._hooks if isinstance(constant, str) and constant == _HOOKS else constant

        return code.replace(co_consts=tuple(map(bound, code.co_consts)))


@functools.cache
def _reporting_code(file: str, source: str, limit: float) -> CodeType:
    tree = _Rewriter(file, limit).visit(ast.parse(source))
    return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)


def _identity(code: CodeType) -> object:
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_name, code.co_firstlineno, code.co_freevars, parameters


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _hook(name: str, *arguments: Any) -> ast.Call:
    nodes = [a if isinstance(a, ast.AST) else ast.Constant(a) for a in arguments]
    return ast.Call(ast.Attribute(ast.Constant(_HOOKS), name, ast.Load()), nodes, [])  # type: ignore[arg-type]


class _Rewriter(ast.NodeTransformer):
    """Turns `a / b` into `finish(begin(site), operand(site, "a", a) / operand(site, "b", b))`."""

    def __init__(self, file: str, limit: float) -> None:
        self._file, self._limit = file, limit
        self._aliases: dict[str, str] = {}

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        kind: SiteKind = "matmul" if isinstance(node.op, ast.MatMult) else "arithmetic"
        return self._operation(kind, node, "left", "right")

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.USub | ast.UAdd):
            return self.generic_visit(node)
        return self._operation("arithmetic", node, "operand")

    def visit_Call(self, node: ast.Call) -> ast.AST:
        site = self._site("call", node)
        iterates = getattr(node.func, "id", None) in ("zip", "enumerate", "list", "tuple")
        if isinstance(node.func, ast.Attribute):
            node.func.value = self._operand(site, node.func.value)
        else:
            node.func = self.visit(node.func)
        node.func = _hook("callee", site, node.func)
        for at, argument in enumerate(node.args):
            if isinstance(argument, ast.Starred):
                argument.value = _hook("unpacked", self._operand(site, argument.value))
            elif iterates:
                node.args[at] = _hook("unpacked", self._operand(site, argument))
            else:
                node.args[at] = self._operand(site, argument)
        for keyword in node.keywords:
            keyword.value = self._operand(site, keyword.value, keyword.arg or "")
        return self._reported(site, node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return self._operation("index", node, "value", "slice")

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self._operation("attribute", node, "value")

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if isinstance(node.ctx, ast.Load) and node.id in ("nan", "inf"):
            return self._reported(self._site("constant", node), node)
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if type(node.value) in (int, float) and not abs(node.value) <= self._limit:  # type: ignore[arg-type]
            return self._reported(self._site("constant", node), node)
        return node

    def visit_Starred(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = _hook("unpacked", node.value)
        return node

    def visit_For(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        node.iter = _hook("unpacked", node.iter)
        return node

    visit_comprehension = visit_For

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        text = self._text(node.elt)
        self.generic_visit(node)
        node.elt = _hook("yielded", text, node.elt)
        return node

    def visit_Assign(self, node: ast.Assign) -> Any:
        parts = (part for whole in node.targets for part in getattr(whole, "elts", [whole]))
        targets = [part for part in parts if isinstance(part, ast.Subscript)]
        if not targets:
            self.generic_visit(node)
            if all(isinstance(whole, ast.Tuple | ast.List) for whole in node.targets):
                node.value = _hook("unpacked", node.value)
            return node
        site = self._site("store", node)
        is_unpacked = any(isinstance(whole, ast.Tuple | ast.List) for whole in node.targets)
        node.value = self._operand(site, node.value, "unpacked" if is_unpacked else "")
        for target in targets:
            target.value = self._operand(site, target.value, "out")
            target.slice = self._operand(site, target.slice, "out")
        around = [ast.Expr(_hook(name, site)) for name in ("begin", "stored")]
        before, after = (ast.copy_location(statement, node) for statement in around)
        return [before, node, after]

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if type(node.op) not in _IN_PLACE:
            return self.generic_visit(node)
        site = self._site("matmul" if isinstance(node.op, ast.MatMult) else "arithmetic", node)
        target, statements = node.target, []
        for part in ("value", "slice"):  # evaluated once, as in the original
            if hasattr(target, part):
                name, expression = f"_nanguard_{part}", getattr(target, part)
                self._aliases[name] = self._text(expression)
                statements.append(ast.Assign([ast.Name(name, ast.Store())], self.visit(expression)))
                setattr(target, part, ast.Name(name, ast.Load()))
        old = copy.deepcopy(target)
        old.ctx = ast.Load()
        operands = self._operand(site, old), self._operand(site, node.value)
        new = ast.copy_location(_hook("in_place", _IN_PLACE[type(node.op)], *operands), node)
        keep = ast.Assign([ast.Name("_nanguard_new", ast.Store())], self._reported(site, new))
        self._aliases["_nanguard_new"] = SITES[site].text
        store = ast.Assign([target], ast.Name("_nanguard_new", ast.Load()))
        for statement in (*statements, keep, store):
            ast.copy_location(statement, node)
        stored = self.visit(store)
        return [*statements, keep, *(stored if isinstance(stored, list) else [stored])]

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if any(isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn) for op in node.ops):
            return node  # `x is np.nan` must stay true
        return self.generic_visit(node)

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        pattern, node.pattern = node.pattern, ast.MatchAs()
        self.generic_visit(node)
        node.pattern = pattern
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.value = node.value and self.visit(node.value)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        body = self.generic_visit(ast.Module(node.body, []))  # and not the annotations
        node.body = body.body  # type: ignore[attr-defined]
        return node

    def _text(self, node: ast.AST) -> str:
        text = ast.unparse(node)
        for name, meaning in self._aliases.items():
            text = text.replace(name, meaning)
        return text

    def _operation(self, kind: SiteKind, node: ast.expr, *operands: str) -> ast.AST:
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            return self.generic_visit(node)
        site = self._site(kind, node)
        for name in operands:
            setattr(node, name, self._operand(site, getattr(node, name)))
        return self._reported(site, node)

    def _site(self, kind: SiteKind, node: ast.expr | ast.stmt) -> int:
        SITES.append(Site(kind, self._file, node.lineno, self._text(node)))
        return len(SITES) - 1

    def _operand(self, site: int, node: ast.expr, role: str = "") -> ast.expr:
        text = self._text(node)
        return ast.copy_location(_hook("operand", site, text, self.visit(node), role), node)

    def _reported(self, site: int, node: ast.expr) -> ast.expr:
        return ast.copy_location(_hook("finish", _hook("begin", site), node), node)
