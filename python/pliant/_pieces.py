"""Cuts a function around a line that cannot be captured.

The statement with that line stays as it is. Each run of other statements becomes a piece: an inner
function with no arguments, which shares the function's variables and is compiled on its own. A
piece that cannot be captured either is cut in the same way.
"""

import __future__

import ast
import copy
import dataclasses
import inspect
import linecache
import traceback
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, TracebackType
from typing import Any

from pliant import _C

PIECE = "<piece>"
OUTCOME = "<outcome>"
RUN = "<pliant runs a piece>"  # a constant, which `_C.run_piece` replaces

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
SCOPES = (*FUNCTIONS, *COMPREHENSIONS, ast.ClassDef)
LOOPS = (ast.For, ast.While)
SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# Code that uses these could tell that it has been cut.
REFLECTIVE = {"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe"}
REFLECTIVE |= {"UnboundLocalError", "NameError"}


@dataclasses.dataclass(eq=False)
class Source:
    """A piece keeps its own among its constants."""

    definition: ast.FunctionDef
    class_name: str | None  # which private names are mangled with
    receiver: str | None  # what `super()` is called on
    variables: set[str]  # the whole function's locals


def split(code: CodeType, line: int | None) -> CodeType | None:
    """Code that does the same, in the form that `Diversion` wants. With no line it is one piece.

    None if there would be no piece, or the source is not at hand.
    """
    source = None if code.co_flags & SUSPENDS else source_of(code)
    if source is None or REFLECTIVE & set(code.co_names) - attributes_in(source.definition):
        return None
    cutter = Cutter(source, code)
    body = cutter.cut(cutter.statements, line, in_loop=False)
    if not cutter.pieces or (is_piece(code) and not cutter.has_native):
        return None
    return cutter.assemble(body)


def attributes_in(definition: ast.FunctionDef) -> set[str]:
    """The names that it uses only as attributes, as in `model.eval()`."""
    nodes = list(ast.walk(definition))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return attributes - names - {"_getframe", "currentframe"}


def codes_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_within(constant)


def compile_quietly(tree: ast.Module, like: CodeType) -> CodeType:
    with warnings.catch_warnings(action="ignore"):  # they have been shown on import
        flags = like.co_flags & __future__.annotations.compiler_flag
        code: CodeType = compile(tree, like.co_filename, "exec", flags, dont_inherit=True)
    return code


def source_of(code: CodeType) -> Source | None:
    """None unless the file, as it is now, gives this very code."""
    for constant in code.co_consts:
        if isinstance(constant, Source):
            return constant
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        if code not in codes_within(compile_quietly(tree, code)):
            return None
    except (SyntaxError, ValueError, RecursionError):
        return None
    pending: list[tuple[ast.AST, str | None]] = [(tree, None)]
    while pending:
        node, class_name = pending.pop()
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno == code.co_firstlineno:
                receiver = code.co_varnames[0] if code.co_argcount else None
                return Source(node, class_name, receiver, {*code.co_varnames, *code.co_cellvars})
        class_name = node.name if isinstance(node, ast.ClassDef) else class_name
        pending += [(child, class_name) for child in ast.iter_child_nodes(node)]
    return None


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes, and those within them that belong to the same function."""
    for node in nodes:
        yield node
        if isinstance(node, COMPREHENSIONS):
            yield from (n.target for n in ast.walk(node) if isinstance(n, ast.NamedExpr))
        elif not isinstance(node, SCOPES):
            yield from in_scope(ast.iter_child_nodes(node))


def name_in(node: ast.AST) -> str | None:
    """The variable that a node itself reads or binds."""
    match node:
        case ast.Name(id=name) | ast.MatchMapping(rest=name):
            return name
        case ast.alias(name=name, asname=alias):
            return alias or name.partition(".")[0]
    return getattr(node, "name", None)  # of a definition, a handler or a pattern


def mentions(nodes: Iterable[ast.AST]) -> Counter[str]:
    return Counter(name for node in nodes for inner in ast.walk(node) if (name := name_in(inner)))


def bound_by(statements: list[ast.stmt]) -> set[str]:
    nodes = in_scope(statements)
    binding = (node for node in nodes if not isinstance(getattr(node, "ctx", None), ast.Load))
    return {name for node in binding if (name := name_in(node))}


def set_before_use(statements: list[ast.stmt]) -> set[str]:
    """The variables that carry nothing into these statements from an earlier turn of a loop."""
    seen: set[str] = set()
    fresh: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.Assign):
            plain = {target.id for target in statement.targets if isinstance(target, ast.Name)}
            fresh |= plain - seen - set(mentions([statement.value]))
        seen |= set(mentions([statement]))
    return fresh


def placed(text: str, like: ast.stmt) -> list[ast.stmt]:
    """Statements at the start of another. `PIECE` and `OUTCOME` in the text are those names."""
    statements = ast.parse(text).body
    for node in ast.walk(ast.Module(statements, [])):
        if isinstance(node, ast.Name):
            node.id = {"PIECE": PIECE, "OUTCOME": OUTCOME}.get(node.id, node.id)
        if "lineno" in node._attributes:
            vars(node).update(lineno=like.lineno, col_offset=like.col_offset)
            vars(node).update(end_lineno=like.lineno, end_col_offset=like.col_offset)
    return statements


def define(name: str, parameters: Iterable[str], body: list[ast.stmt], at: ast.stmt) -> Any:
    (definition,) = placed("def f(): pass", at)
    assert isinstance(definition, ast.FunctionDef)
    definition.name, definition.body = name, body
    definition.args.args = [ast.copy_location(ast.arg(each), definition) for each in parameters]
    return definition


class InOneScope(ast.NodeTransformer):
    def generic_visit(self, node: ast.AST) -> ast.AST:
        return node if isinstance(node, (*FUNCTIONS, ast.ClassDef)) else super().generic_visit(node)


class Movable(InOneScope):
    """Rewrites what would mean something else in an inner function."""

    def __init__(self, receiver: str | None) -> None:
        self.receiver = receiver
        self.globals: set[str] = set()
        self.nonlocals: set[str] = set()

    def visit_Global(self, node: ast.Global) -> ast.AST:
        self.globals.update(node.names)
        return ast.copy_location(ast.Pass(), node)

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.AST:
        self.nonlocals.update(node.names)
        return ast.copy_location(ast.Pass(), node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return ast.copy_location(plain, node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if name_in(node.func) == "super" and not node.args and self.receiver:
            names = ("__class__", self.receiver)
            node.args = [ast.copy_location(ast.Name(name, ast.Load()), node) for name in names]
        return node


class Exits(InOneScope):
    """Has a piece return `(value,)`, "break" or "continue" where its statements would leave it."""

    def __init__(self) -> None:
        self.found: set[str] = set()
        self.loops = 0

    def visit_Return(self, node: ast.Return) -> ast.AST:
        self.found.add("return")
        value = node.value or ast.copy_location(ast.Constant(None), node)
        node.value = ast.copy_location(ast.Tuple([value], ast.Load()), node)
        return node

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.AST:
        if self.loops:
            return node
        word = type(node).__name__.lower()
        self.found.add(word)
        return placed(f"return {word!r}", node)[0]

    def visit_For(self, node: ast.For | ast.While) -> ast.AST:
        self.loops += 1
        node.body = [self.visit(statement) for statement in node.body]
        self.loops -= 1
        node.orelse = [self.visit(statement) for statement in node.orelse]
        return node

    visit_Continue = visit_Break
    visit_While = visit_For


class Cutter:
    def __init__(self, source: Source, code: CodeType) -> None:
        self.source, self.code = source, code
        self.declared = Movable(source.receiver)
        self.statements = [self.declared.visit(s) for s in copy.deepcopy(source.definition.body)]
        flags = (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)
        count = code.co_argcount + code.co_kwonlyargcount
        self.parameters = code.co_varnames[: count + sum(bool(code.co_flags & f) for f in flags)]
        arguments = (n.arg for n in ast.walk(source.definition.args) if isinstance(n, ast.arg))
        closures = (n for n in in_scope(self.statements) if isinstance(n, SCOPES))
        self.always_shared = {*arguments, *mentions(closures), *self.declared.nonlocals}
        self.mentions = mentions(self.statements)
        self.locals = bound_by(self.statements) - self.declared.globals - self.declared.nonlocals
        self.pieces: list[Source] = []
        self.has_native = False

    def cut(self, statements: list[ast.stmt], line: int | None, in_loop: bool) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        run: list[ast.stmt] = []
        for statement in statements:
            if not self.stays_native(statement, line):
                run.append(statement)
                continue
            self.has_native = True
            result += [*self.piece(run, in_loop), statement]
            run = []
            # The line may be in the head of an `if`, a loop or a `with`, or in one of its blocks.
            for field in () if isinstance(statement, SCOPES) else ("body", "orelse"):
                if block := getattr(statement, field, None):
                    repeats = in_loop or isinstance(statement, LOOPS)
                    setattr(statement, field, self.cut(block, line, repeats))
        return result + self.piece(run, in_loop)

    @staticmethod
    def stays_native(statement: ast.stmt, line: int | None) -> bool:
        first = min(n.lineno for n in [statement, *getattr(statement, "decorator_list", ())])
        return (line is not None and first <= line <= (statement.end_lineno or first)) or any(
            isinstance(node, ast.keyword) and node.arg == "stacklevel"
            for node in in_scope([statement])
        )

    def piece(self, statements: list[ast.stmt], in_loop: bool) -> list[ast.stmt]:
        """The statements that define and run one, unless these could do no work."""
        work = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.AugAssign)
        if not any(isinstance(node, work) for s in statements for node in ast.walk(s)):
            return statements
        first, bound, own = statements[0], bound_by(statements), mentions(statements)
        private = {name for name in bound if own[name] == self.mentions[name]} - self.always_shared
        if in_loop:
            private &= set_before_use(statements)
        exits = Exits()
        body = [exits.visit(statement) for statement in statements]
        shared = bound - private - self.declared.globals
        definition = define(PIECE, (), [*self.declarations(shared, first), *body], first)
        self.pieces.append(dataclasses.replace(self.source, definition=definition))

        text = f"OUTCOME = {RUN!r}.__call__(PIECE)\n"
        for word in sorted(exits.found - {"return"}):
            text += f"if OUTCOME == {word!r}: {word}\n"
        if "return" in exits.found:
            text += "if OUTCOME is not None: return OUTCOME[0]\n"
        return [definition, *placed(text, first)]

    def declarations(self, nonlocals: Iterable[str], at: ast.stmt) -> list[ast.stmt]:
        lists = {"global": self.declared.globals, "nonlocal": set(nonlocals)}
        lines = (f"{word} {', '.join(sorted(names))}" for word, names in lists.items() if names)
        return placed("\n".join(lines), at)

    def assemble(self, body: list[ast.stmt]) -> CodeType | None:
        code, at = self.code, self.source.definition
        # An annotation makes a variable local, though only pieces bind it.
        variables = placed("\n".join(f"{name}: None" for name in sorted(self.locals)), at)
        body = [*self.declarations(code.co_freevars, at), *variables, *body]
        outer = [define("<function>", self.parameters, body, at)]
        if name := self.source.class_name:
            declaration, holder = placed(f"global {name}\nclass {name}: pass", at)
            vars(holder).update(body=outer)
            outer = [holder] if name in code.co_freevars else [declaration, holder]
        tree = ast.Module([define("<outer>", code.co_freevars, outer, at)], [])
        try:
            codes = codes_within(compile_quietly(tree, code))
        except SyntaxError:
            return None
        made = next(each for each in codes if each.co_name == "<function>")
        return self.finish(made, made.co_qualname) if made.co_freevars == code.co_freevars else None

    def finish(self, made: CodeType, prefix: str) -> CodeType:
        """Gives the code and all within it the names that they had, and their other constants."""

        def renamed(name: str) -> str:
            rest = name.removeprefix(prefix).removeprefix(f".<locals>.{PIECE}")
            return self.code.co_qualname + rest

        def finished(constant: object) -> object:
            if isinstance(constant, CodeType):
                return self.finish(constant, prefix)
            if isinstance(constant, str) and constant.startswith(prefix):  # a class's name
                return renamed(constant)
            return _C.run_piece if constant == RUN else constant

        constants, name = [finished(constant) for constant in made.co_consts], made.co_name
        if name == PIECE:
            constants.append(self.pieces.pop(0))  # they come in the order of their statements
        return made.replace(
            co_name=self.code.co_name if name in (PIECE, "<function>") else name,
            co_qualname=renamed(made.co_qualname),
            co_consts=tuple(constants),
        )


def is_piece(code: CodeType) -> bool:
    return any(isinstance(constant, Source) for constant in code.co_consts)


def as_if_whole(error: NameError, trace: TracebackType, piece: FunctionType) -> NameError | None:
    """The error for a local variable that has no value, which to a piece is a free variable."""
    *_, (frame, _) = traceback.walk_tb(trace)
    code, source = frame.f_code, source_of(piece.__code__)
    if code.co_qualname != piece.__code__.co_qualname or error.name not in code.co_freevars:
        return None
    if source is None or error.name not in source.variables:
        return None
    message = f"cannot access local variable {error.name!r} where it is not associated with a value"
    return UnboundLocalError(message).with_traceback(trace)
