"""Exports that are imported on first use."""

import ast
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path


def exports(package: str, modules: Mapping[str, str]) -> Callable[[str], object]:
    """Returns a package's `__getattr__`. `modules` has the module of each name, within the package."""

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find


def reexported(package: str, file: str) -> dict[str, str]:
    """Returns the `modules` for `exports`, from the lines `from M import X as X` that type checkers read."""
    found = (node for node in ast.walk(ast.parse(Path(file).read_bytes())) if isinstance(node, ast.ImportFrom))
    return {it.asname: str(node.module).removeprefix(f"{package}.") for node in found for it in node.names if it.asname}
