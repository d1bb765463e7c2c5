"""Reads a script, without running it, to choose what can be imported ahead of it."""

from __future__ import annotations

import ast
import importlib.machinery
import os
import sys
from typing import Any, Iterator, NamedTuple  # noqa: UP035

STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"


class Import(NamedTuple):
    module: str
    names: tuple[str, ...] = ()
    is_named: bool = False


def top(module: str) -> str:
    return module.partition(".")[0]


def imports_of(statement: ast.stmt) -> list[Import]:
    if isinstance(statement, ast.Import):
        return [Import(alias.name) for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        module = "." * statement.level + (statement.module or "")
        return [Import(module, tuple(alias.name for alias in statement.names))]
    return []


def executed(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of a statement that run with it, which a function's body does not."""
    yield node
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from executed(child)


def last_name(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def changes_variables(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return last_name(node.value) == "environ" and not isinstance(node.ctx, ast.Load)
    if not isinstance(node, ast.Call):
        return False
    name, owner = last_name(node.func), last_name(getattr(node.func, "value", node))
    is_change = owner == "environ" and name in ("setdefault", "update", "pop")
    is_path = owner == "path" and name in ("insert", "append")
    return is_change or is_path or name in ("putenv", "load_dotenv")


def may_configure(node: ast.AST) -> bool:
    """Whether it may be there to change what a later import does."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return last_name(node.value.func) != "print"
    is_part = isinstance(node, (ast.Attribute, ast.Subscript))
    return (is_part and not isinstance(node.ctx, ast.Load)) or changes_variables(node)  # type: ignore[attr-defined]


class Script:
    """What `python` was told to run."""

    def __init__(self, target: str, is_module: bool, beside: str | None = None) -> None:
        self.target, self.is_module, self.beside = target, is_module, beside

    def folder(self) -> str:
        """What Python will put first on `sys.path`."""
        if self.is_module:
            return self.beside or os.getcwd()
        return os.path.dirname(os.path.realpath(self.target))

    def sources(self) -> list[str]:
        """A module's packages run before it does. Nothing is imported to find them."""
        if not self.is_module:
            return [self.target] if os.path.isfile(self.target) else []
        found, path = [], [self.folder(), *sys.path]
        for name in [*self.target.split("."), "__main__"]:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            if spec is None:
                break
            if spec.origin and spec.origin.endswith(".py"):
                found.append(spec.origin)
            if spec.submodule_search_locations is None:
                break
            path = list(spec.submodule_search_locations)
        return found

    def statements(self) -> list[ast.stmt]:
        found: list[ast.stmt] = []
        for path in self.sources():
            try:
                with open(path, "rb") as file:
                    found += ast.parse(file.read()).body
            except (OSError, SyntaxError, ValueError):
                # Python reports it when the script starts.
                break
        return found

    def is_installed(self, module: str) -> bool:
        """The project's own modules are not, wherever they lie: importing one may do anything."""
        name = top(module)
        if not name or (self.is_module and name == top(self.target)):
            return False
        spec = importlib.machinery.PathFinder.find_spec(name, [self.folder(), *sys.path])
        if spec is None:
            return name in sys.builtin_module_names
        places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or [])
        return any(map(is_library, places))

    def changes_variables(self, statement: ast.stmt, seen: set[str]) -> bool:
        """Also through the project's own modules that it imports."""
        parts = list(executed(statement))
        for found in (
            it for part in parts if isinstance(part, ast.stmt) for it in imports_of(part)
        ):
            for module in {found.module, *(f"{found.module}.{it}" for it in found.names)} - seen:
                seen.add(module)
                if top(module) and not self.is_installed(module):
                    own = Script(module, True, self.folder()).statements()
                    if any(self.changes_variables(inner, seen) for inner in own):
                        return True
        return any(map(changes_variables, parts))


def is_library(path: str) -> bool:
    return (
        path.startswith(STANDARD_LIBRARY) or "/site-packages/" in path or "/dist-packages/" in path
    )


def has_imports(statements: list[ast.stmt]) -> bool:
    parts = (part for statement in statements for part in executed(statement))
    return any(isinstance(part, (ast.Import, ast.ImportFrom)) for part in parts)


def plan(script: Script, order: dict[str, Any]) -> tuple[list[Import], list[str]]:
    """What to import, in the script's own order, and what to tell the user."""
    named = {top(module) for module in order["modules"]}
    wanted: list[Import] = []
    notes: list[str] = []
    is_top, statements = order["auto"], script.statements()
    seen: set[str] = set()
    for place, statement in enumerate(statements):
        for found in imports_of(statement):
            if is_top and not script.is_installed(found.module):
                is_top = False
                notes.append(f"auto stops at `{found.module}`, which is not an installed package")
            if is_top or top(found.module) in named:
                wanted.append(found._replace(is_named=top(found.module) in named))
        left = named - {top(it.module) for it in wanted}
        if not (is_top or named) or not has_imports(statements[place:]):
            break
        if is_top and any(map(may_configure, executed(statement))):
            is_top = False
            notes.append(f"auto stops at line {statement.lineno}, which may affect later imports")
        if named and script.changes_variables(statement, seen):
            named -= left
            notes += [
                f"`{module}` is left to the script, whose line {statement.lineno} changes the "
                "variables or sys.path first; set those with --env"
                for module in sorted(left)
            ]
            break
    rest = [module for module in order["modules"] if top(module) in named]
    wanted += [Import(module, is_named=True) for module in rest]
    skipped = [at for at, it in enumerate(wanted) if it.module in order["skip"]]
    # What the script imports after a skipped module may rely on coming after it.
    first = min(skipped, default=len(wanted))
    kept = [it for at, it in enumerate(wanted) if at not in skipped and (at < first or it.is_named)]
    return kept, notes
