"""Turns Python that is written in a test into the `agent.py` of a scratch project.

A program is made of parts. A part is a function marked `@program`, whose body becomes the top level of `agent.py`, or
the `Path` of a module. Parts are only read and never called, so they work the same in this process and in another.

    @program
    def paying(app, OPTIONS=NO_OPTIONS, THEN=None):
        @app.effect(**OPTIONS)
        async def pay(cents):
            note("bank", cents)

        @app.workflow
        async def main():
            await pay(5)
            THEN()

    project.write(paying, OPTIONS={"idempotent": True}, THEN=lambda pay: awaited(pay(7)))

- A parameter such as `app` or `pay` names something that the rest of the program defines.
- A parameter in capitals is a blank. Where it is used as a value, the source of the given value takes its place. Where
  it is called, the body of the given function or lambda does, or of each in a list. The blank IS_ASYNC fills itself.
- Whatever else a part uses from its own file is copied: imports, constants, helpers, and the test's variables.
- A `return` at the end of a part is dropped. It tells the linter which variables are there for others to use.
- A program is written with `async def`, and `as_def` derives the sync variant.
"""

import ast
import copy
import functools
import inspect
import pickle
import re
import symtable
from pathlib import Path
from types import MappingProxyType, ModuleType

from support import world

NO_OPTIONS = MappingProxyType({})

PRELUDE = """\
import asyncio, os, sys, time
from dataclasses import dataclass
import waypost
from support.world import *
app, note = waypost.App("test", patience=1), note_here()
"""

_TWINS = (
    r"\b(together|until|nap|waypost\.(?:sleep|receive|first|emit|loop|brief)|Conversation\.open|chat\.(?:fit|ask)"
    r"|facts\.(?:put|get|latest|search|history|forget)|(?:orders|holds)\.(?:read|read_many|find|unchanged))\("
)
"""The calls whose sync variant has a name that ends in `_sync`."""

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def program(function):
    """Marks a function whose body is a part of a program."""
    return function


def awaited(call):
    """Stands for `await call` in a lambda, where Python does not allow that."""
    raise AssertionError("A lambda that uses awaited() is for filling a blank, and cannot be called.")


def as_def(source):
    return re.sub(_TWINS, r"\1_sync(", re.sub(r"\b(async|await) ", "", source))


def render(parts, edits, blanks, is_async):
    """The source that follows PRELUDE. Each of `edits` is a part that replaces the definitions of the same names."""
    renderer = _Renderer({"IS_ASYNC": is_async, **blanks})
    statements = [statement for part in parts for statement in renderer.part(part)]
    for edit in edits:
        statements = _replace(statements, renderer.part(edit))
    source = _unparse(statements)
    _check(source, renderer.declared, blanks)
    return source


def script(part, **blanks):
    """The source of a part that runs without PRELUDE, and so without `app` and the names of support.world."""
    return _unparse(_Renderer(blanks, prelude="").part(part))


def _unparse(statements):
    return "".join(f"{ast.unparse(statement)}\n" for statement in statements)


def _check(source, declared, blanks):
    """Catches what the linter cannot: a parameter that nothing defines, and a blank that no part has."""
    assert not (unknown := blanks.keys() - declared), f"The program has no blank named {sorted(unknown)}."
    symbols = symtable.symtable(PRELUDE + source, "agent.py", "exec").get_symbols()
    defined = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    missing = declared - defined - vars(world).keys()
    missing = missing and missing & _globals_in(source)
    assert not missing, f"Nothing in the program defines or fills {sorted(missing)}."


class _Renderer:
    def __init__(self, blanks, prelude=PRELUDE):
        self.declared = set()
        self._blanks = blanks
        self._copied = set(prelude.splitlines())
        self._needed = []  # Statements that must come before the part that is being rendered.

    def part(self, part):
        if isinstance(part, Path):
            body = ast.parse(part.read_text()).body
            names = {name for statement in body for name in _bound_by(statement) if name.isupper()}
            self.declared |= names
            body = self._fill(body, {name: self._blanks[name] for name in names & self._blanks.keys()})
        else:
            body = self.body(part)
            body = body[:-1] if isinstance(body[-1], ast.Return) else body
        needed, self._needed = self._needed, []
        return needed + body

    def body(self, function):
        """The statements of a function or lambda, with its blanks filled."""
        node, blanks = self._read(function), {}
        for name, parameter in inspect.signature(function).parameters.items():
            self.declared.add(name)
            if name.isupper() and name in self._blanks:
                blanks[name] = self._blanks[name]
            elif parameter.default is not parameter.empty:
                blanks[name] = parameter.default
        if isinstance(node, ast.Lambda):
            return self._fill([ast.Expr(node.body)], blanks)
        return self._fill(node.body[bool(ast.get_docstring(node)) :] or [ast.Pass()], blanks)

    def value(self, value):
        """An expression that makes the value again."""
        if value is None or type(value) in (bool, int, float, str, bytes):
            is_negative = type(value) in (int, float) and value < 0  # As a constant, -2 ** 2 would lose its brackets.
            return ast.UnaryOp(ast.USub(), ast.Constant(-value)) if is_negative else ast.Constant(value)
        if type(value) in (dict, MappingProxyType):
            return ast.Dict([*map(self.value, value)], [*map(self.value, value.values())])
        if kind := {list: ast.List, tuple: ast.Tuple, set: ast.Set}.get(type(value)):
            return kind(elts=[*map(self.value, value)])
        if inspect.isfunction(value) and value.__name__ == "<lambda>":
            return self._fill([ast.Expr(self._read(value))], {})[0].value
        if inspect.isfunction(value) or inspect.isclass(value):
            return ast.Name(self._define(value))
        source, kind = repr(value), type(value)
        if source.startswith(f"{kind.__module__}."):
            self._need(f"import {kind.__module__}")
        else:
            assert source.startswith(f"{kind.__name__}("), f"A program cannot be given {source}. Give it a lambda."
            self._define(kind)
        return ast.parse(source).body[0].value

    def _fill(self, statements, blanks):
        return _Filler(self, blanks).visit(ast.Module(statements, [])).body

    def _define(self, value):
        """Makes a function or class available under its own name."""
        if "<locals>" in value.__qualname__:
            self._need(ast.unparse(self._read(value)))
        elif value.__module__.rpartition(".")[2].startswith("test_"):
            self._copy(value.__name__, inspect.getfile(value))
        elif value.__module__ not in ("builtins", world.__name__):
            self._need(f"from {value.__module__} import {value.__name__}")
        return value.__name__

    def _read(self, function):
        """The function's syntax tree. What it uses from around it is copied into the program."""
        pickled, names = _find(function.__code__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name in sorted(names | cells.keys()):
            if name not in cells:
                self._copy(name, function.__code__.co_filename)
            elif isinstance(value := cells[name].cell_contents, ModuleType):
                self._need(f"import {value.__name__} as {name}")
            elif value is not function and (source := ast.unparse(self.value(value))) != name:
                self._need(f"{name} = {source}")
        return pickle.loads(pickled)

    def _copy(self, name, file):
        """Copies the statements that define a name at the top level of a file."""
        if (name, file) in self._copied:
            return
        self._copied.add((name, file))
        for statement in _top_level(file).get(name, ()):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                if getattr(statement, "module", None) not in (world.__name__, __name__):
                    statement = copy.copy(statement)
                    statement.names = [alias for alias in statement.names if name in _bound_by(alias)]
                    self._need(ast.unparse(statement))
            else:
                for used in sorted(_globals_in(_source_of(statement))):
                    self._copy(used, file)
                self._need(_source_of(statement))

    def _need(self, source):
        if source not in self._copied:
            self._copied.add(source)
            self._needed += ast.parse(source).body


class _Filler(ast.NodeTransformer):
    def __init__(self, renderer, blanks):
        self._renderer, self._blanks = renderer, blanks

    def visit_Name(self, node):
        is_blank = node.id in self._blanks and isinstance(node.ctx, ast.Load)
        return self._renderer.value(self._blanks[node.id]) if is_blank else node

    def visit_Expr(self, node):
        return self._inlined(node.value) if self._is_called_blank(node.value) else self.generic_visit(node)

    def visit_Call(self, node):
        if self._is_called_blank(node):
            [statement] = self._inlined(node)  # Inside an expression, there is room for only one.
            return ast.Constant(None) if isinstance(statement, ast.Pass) else statement.value
        node = self.generic_visit(node)
        return ast.Await(*node.args) if getattr(node.func, "id", None) == awaited.__name__ else node

    def _is_called_blank(self, node):
        is_bare_call = isinstance(node, ast.Call) and not node.args and not node.keywords
        if not is_bare_call or getattr(node.func, "id", None) not in self._blanks:
            return False
        return not inspect.isclass(self._blanks[node.func.id])

    def _inlined(self, call):
        given = self._blanks[call.func.id]
        functions = filter(None, given if isinstance(given, list | tuple) else [given])
        return [statement for function in functions for statement in self._renderer.body(function)] or [ast.Pass()]


def _replace(statements, edit):
    """Puts each new definition in the place of the old one, and what is wholly new before the next that is not."""
    statements, new = list(statements), []
    for statement in edit:
        new.append(statement)
        names = set() if isinstance(statement, ast.Import | ast.ImportFrom) else _bound_by(statement) - {"_"}
        if places := [place for place, old in enumerate(statements) if names & _bound_by(old)]:
            statements[places[-1] : places[-1] + 1], new = new, []
    return statements + new


@functools.cache
def _parse(file):
    return ast.parse(Path(file).read_text(), file)


_source_of = functools.cache(ast.unparse)


@functools.cache
def _top_level(file):
    statements = {}
    for statement in _parse(file).body:
        for name in _bound_by(statement):
            statements.setdefault(name, []).append(statement)
    return statements


def _find(code):
    return _find_at(code.co_filename, code.co_firstlineno, code.co_name, tuple(code.co_positions()))


@functools.cache
def _find_at(file, line, name, positions):
    """The node that a code object was compiled from, pickled for quick copies, and the global names that it uses."""

    def fit(node):
        """Tells apart the lambdas on a line: the right one is the smallest whose body has all the instructions."""
        start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
        inside = sum(start <= (a, c) and (b, d) <= end for a, b, c, d in positions if d)
        return inside, start

    found = _functions(file)[line, name]
    node = max(found, key=fit) if name == "<lambda>" else found[0]
    return pickle.dumps(node), _globals_in(ast.unparse(node))


@functools.cache
def _functions(file):
    """By first line and name."""
    found = {}
    for node in ast.walk(_parse(file)):
        if isinstance(node, ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef):
            line = [*getattr(node, "decorator_list", ()), node][0].lineno
            found.setdefault((line, getattr(node, "name", "<lambda>")), []).append(node)
    return found


@functools.cache
def _globals_in(source):
    tables, names = [symtable.symtable(source, "agent.py", "exec")], set()
    for table in tables:
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
        tables += table.get_children()
    return names


def _bound_by(node):
    """The names that a statement defines in its own scope."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(getattr(node, "ctx", None), ast.Store) else set()
    if isinstance(node, ast.Lambda | ast.comprehension):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _bound_by(child)}
