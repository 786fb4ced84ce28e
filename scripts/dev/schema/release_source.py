"""Looks up names in a DeepSpeed release's source without importing it."""

import ast
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple


class Definition(NamedTuple):
    module: "Module"
    node: ast.AST


class Source:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._modules: dict[Path, Module] = {}

    def module(self, path: Path | str) -> "Module | None":
        """`path` has no suffix. None for a module that is not DeepSpeed's, or not in this release."""
        for file in ((self.root / path).with_suffix(".py"), self.root / path / "__init__.py"):
            if file.exists():
                return self._modules.setdefault(file, Module(self, file))
        return None


class Module:
    def __init__(self, source: Source, file: Path) -> None:
        self.source = source
        self.file = file

    @cached_property
    def tree(self) -> ast.Module:
        return ast.parse(self.file.read_text(encoding="utf-8"))

    @cached_property
    def _defined(self) -> dict[str, ast.AST]:
        defined: dict[str, ast.AST] = {}
        for node in self.tree.body:
            match node:
                case ast.FunctionDef(name) | ast.ClassDef(name):
                    defined[name] = node
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    defined[name] = value
        return defined

    @cached_property
    def _imports(self) -> list[ast.ImportFrom]:
        return [node for node in ast.walk(self.tree) if isinstance(node, ast.ImportFrom)]

    def find(self, name: str, seen: tuple["Module", ...] = ()) -> Definition | None:
        if name in self._defined:
            return Definition(self, self._defined[name])
        for node in self._imports:
            for alias in node.names:
                if (alias.asname or alias.name) not in (name, "*"):
                    continue
                base = self.file.parents[node.level - 1] if node.level else self.source.root
                origin = self.source.module(base.joinpath(*(node.module or "").split(".")))
                wanted = name if alias.name == "*" else alias.name
                if origin and origin not in seen and (found := origin.find(wanted, (*seen, self))):
                    return found
        return None

    def constant(self, node: ast.AST | None) -> Any:
        """The value of a literal, or of a name for one; Ellipsis for anything else."""
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
                return -value
            case ast.List(items) | ast.Tuple(items):
                return [self.constant(item) for item in items]
            case ast.Name(name) if found := self.find(name):
                return found.module.constant(found.node)
        return ...


def methods(owner: ast.ClassDef) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in owner.body if isinstance(node, ast.FunctionDef)}
