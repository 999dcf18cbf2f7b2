"""Folders in which each file adds one architecture or format, under its own name."""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType


def module_names(package: ModuleType) -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(package.__path__))


def find_module(package: ModuleType, name: str) -> ModuleType | None:
    name = name.replace("-", "_")
    return importlib.import_module(f"{package.__name__}.{name}") if name in module_names(package) else None
