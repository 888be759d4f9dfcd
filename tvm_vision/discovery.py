"""Importing a whole package, so that its definitions or programs register themselves."""

import importlib
import pkgutil


def import_modules(package: str) -> None:
    """Imports every module of a package and of the packages inside it."""
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        if module.ispkg:
            import_modules(module.name)
        else:
            importlib.import_module(module.name)
