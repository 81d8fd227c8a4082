"""Rewrites a syntax tree so that it reports each operation to a tracer.

A trace function sees only lines, and NumPy's error state misses Python floats and fires on
harmless branches. Seeing each operation with its operands has neither problem. The functions
still do the operations themselves, in their own frames.
"""

import ast
import copy
import re
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from ..source import Site, SiteKind

HOOKS = "<the tracer>"
_SPELLINGS = {"nan", "inf"}
_BY_IDENTITY = ast.Is | ast.IsNot | ast.In | ast.NotIn
_IN_PLACE = {ast.Add: "iadd", ast.Sub: "isub", ast.Mult: "imul", ast.Div: "itruediv"}
_IN_PLACE |= {ast.FloorDiv: "ifloordiv", ast.Mod: "imod", ast.Pow: "ipow", ast.MatMult: "imatmul"}


def _hook(name: str, *arguments: Any) -> ast.Call:
    nodes = [a if isinstance(a, ast.AST) else ast.Constant(a) for a in arguments]
    return ast.Call(ast.Attribute(ast.Constant(HOOKS), name, ast.Load()), nodes, [])  # type: ignore[arg-type]


class Rewriter(ast.NodeTransformer):
    """Turns `a / b` into `finish(begin(site), operand(site, "a", a) / operand(site, "b", b))`."""

    def __init__(self, file: str, limit: float) -> None:
        self._file, self._limit = file, limit
        self._aliases: dict[str, str] = {}
        self._lambdas: Counter[object] = Counter()
        self._fixed: set[str] = set()
        self.sites: dict[str, Site] = {}  # by the text that stands for each

    def visit_Module(self, node: ast.Module) -> ast.AST:
        self._lambdas.update(_header(one) for one in ast.walk(node) if isinstance(one, ast.Lambda))
        self._fixed = _fixed_names(node)
        return self.generic_visit(node)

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

    def visit_Expr(self, node: Any) -> Any:
        method: Any = getattr(node.value, "func", None)
        if getattr(method, "attr", "") != "resize":
            return self.generic_visit(node)
        if isinstance(method.value, ast.Name):  # Python 3.14 must load it without a new reference
            return [ast.copy_location(ast.Expr(_hook("released", method.value)), node), node]
        method.value = _hook("released", self.visit(method.value))
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        node.value = node.value and _hook("returned", self.visit(node.value))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return self._operation("index", node, "value", "slice")

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self._operation("attribute", node, "value")

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if isinstance(node.ctx, ast.Load) and node.id in _SPELLINGS:
            return self._reported(self._site("constant", node), node)
        if isinstance(node.ctx, ast.Load) and node.id in self._fixed:
            return ast.copy_location(_hook("named", self._site("constant", node), node), node)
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
        self._aliases["_nanguard_new"] = self.sites[site].text
        store = ast.Assign([target], ast.Name("_nanguard_new", ast.Load()))
        for statement in (*statements, keep, store):
            ast.copy_location(statement, node)
        stored = self.visit(store)
        return [*statements, keep, *(stored if isinstance(stored, list) else [stored])]

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if _is_by_identity(node):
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
        node.decorator_list.append(ast.copy_location(_hook("made").func, node))
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        if self._lambdas[_header(node)] > 1:  # their code could not be told apart
            return node
        self.generic_visit(node)
        node.body = _hook("returned", node.body)
        return ast.copy_location(_hook("made", node), node)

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

    def _site(self, kind: SiteKind, node: ast.expr | ast.stmt) -> str:
        name = f"<the tracer's site {len(self.sites)}>"
        self.sites[name] = Site(kind, self._file, node.lineno, self._text(node))
        return name

    def _operand(self, site: str, node: ast.expr, role: str = "") -> ast.expr:
        text = self._text(node)
        return ast.copy_location(_hook("operand", site, text, self.visit(node), role), node)

    def _reported(self, site: str, node: ast.expr) -> ast.expr:
        return ast.copy_location(_hook("finish", _hook("begin", site), node), node)


def compares_by_identity(tree: ast.AST) -> bool:
    """Whether it has such as `x is np.nan`, which a copy of that NaN would change."""
    names = set(_SPELLINGS)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and _last_name(node.value) in _SPELLINGS:
            names.update(map(_last_name, node.targets))
    tests = (node for node in ast.walk(tree) if _is_by_identity(node))
    return any(_last_name(part) in names - {""} for test in tests for part in ast.walk(test))


def _fixed_names(tree: ast.AST) -> set[str]:
    """Those that may stand for a constant: globals that no function sets, and defaults of NaN."""
    names, variables = set[str](), set[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.Lambda):
            inside = (one for one in ast.walk(node) if isinstance(one, ast.Name))
            variables.update(one.id for one in inside if isinstance(one.ctx, ast.Store))
            variables.update(_variable_parameters(node.args))
    return names - variables


def _variable_parameters(node: ast.arguments) -> Iterator[str]:
    parameters = [*node.posonlyargs, *node.args, *node.kwonlyargs]
    defaults = [*node.defaults, *node.kw_defaults]
    for parameter, default in zip_longest(reversed(parameters), reversed(defaults)):
        words = re.findall(r"\w+", ast.unparse(default)) if default else ()
        if _SPELLINGS.isdisjoint(words):
            yield parameter.arg


def _header(node: ast.Lambda) -> object:
    parameters = *node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs
    return node.lineno, tuple(one.arg for one in parameters)


def _is_by_identity(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare) and any(isinstance(op, _BY_IDENTITY) for op in node.ops)


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")
