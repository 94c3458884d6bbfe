"""Read the names that an original library's classes have, without importing that library."""

import ast
import importlib.util
from pathlib import Path


def members(package, file, classes):
    """Return the methods that the classes in a package's file define, and the attributes that they assign."""
    path = Path(importlib.util.find_spec(package).origin).parent / file
    found = [node for node in ast.parse(path.read_text()).body if getattr(node, "name", "") in classes.split()]
    assert len(found) == len(classes.split())
    names = {node.name for cls in found for node in cls.body if isinstance(node, ast.FunctionDef)}
    for node in (node for cls in found for node in ast.walk(cls) if isinstance(node, ast.Attribute)):
        if isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self":
            names.add(node.attr)
    return {name for name in names if not name.startswith("__")}


def refused(*guards):
    return {name for guard in guards for name in (*guard.unused, *guard.fixed)}
