"""The rules of docs/architecture.md that the import contracts in pyproject.toml cannot express."""

import ast
import builtins
import gc
import graphlib
from collections import Counter
from pathlib import Path

import pytest

import waypost
from waypost._runtime import extension

SOURCE = Path(waypost.__file__).parent


@pytest.fixture(scope="module")
def trees():
    """By path within the package."""
    gc.collect()  # on Python 3.11, a finalizer that formats a traceback in the middle of `ast.parse` breaks it
    return {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py")}


def module_of(path):
    return f"waypost/{path}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def attributes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def test_there_is_no_import_cycle_even_inside_functions_or_for_types(trees):
    imports = {module_of(path): set() for path in trees}
    for path, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module in imports:
                named = (f"{node.module}.{alias.name}" for alias in node.names)
                imports[module_of(path)] |= {name if name in imports else node.module for name in named}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(trees)


def test_a_folder_holds_fifteen_modules_at_most(trees):
    sizes = Counter(Path(path).parent.as_posix() for path in trees if not path.endswith("__.py"))
    assert {folder: size for folder, size in sizes.items() if size > 15} == {}


def test_extensions_use_only_the_listed_members_of_an_execution(trees):
    used = {
        (path, node.attr)
        for path, tree in trees.items()
        if path.startswith(("_context/", "_memory/", "_views/", "integrations/"))
        for node in attributes(tree)
        if ast.unparse(node.value).endswith(("execution", "_execution()"))
    }
    assert used
    assert {each for each in used if each[1] not in extension.EXECUTION_MEMBERS} == set()


def test_only_the_calls_with_a_replay_of_their_own_go_around_make_call(trees):
    admitting = {
        path.removeprefix("_runtime/")
        for path, tree in trees.items()
        if any(ast.unparse(node) == "claims.admit" for node in attributes(tree) if node.attr == "admit")
    }
    containers = {"flow/scopes.py", "flow/loops.py", "flow/races.py", "flow/framework_scopes.py"}
    assert admitting == {
        "execution/lifecycle.py",
        "effects/effects.py",
        "flow/emits.py",
        "steps/streams.py",
        *containers,
    }


def test_no_annotation_means_a_builtin_that_a_method_of_its_class_hides(trees):
    """From Python 3.14 on, annotations are evaluated late, when they see every method of the class."""
    hidden = []
    for path, tree in trees.items():
        for cls in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
            methods = [node for node in cls.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
            names = {method.name for method in methods} & vars(builtins).keys()
            for method in methods if names else ():
                arguments = [node for node in ast.walk(method.args) if isinstance(node, ast.arg)]
                for annotation in filter(None, [method.returns, *(each.annotation for each in arguments)]):
                    if any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(annotation)):
                        hidden.append((path, cls.name, method.name))
    assert hidden == []
