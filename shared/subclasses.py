"""Finding the classes that a package defines, so that adding one takes no edit to a list."""

import importlib
import inspect
import pkgutil
from typing import Any


def subclasses_in(package: str, base: type) -> list[Any]:
    """Import every module of `package`, and return the subclasses of `base` that they define, by module name."""
    found = []
    for module_info in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        module = importlib.import_module(module_info.name)
        for _, member in inspect.getmembers(module, inspect.isclass):
            if issubclass(member, base) and member.__module__ == module.__name__:
                found.append(member)
    return found
