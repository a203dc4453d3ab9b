"""Finds what a command line names: `module:name`, `file.py:name` or a command."""

import pkgutil
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from hashlib import sha256
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

REFERENCE = re.compile(r"(?:[\w.]+|.+\.py):\w+")


class Loader:
    """Python has one module for each name, and users have a `task.py` in each folder."""

    def __init__(self) -> None:
        self._folders: set[Path] = set()

    def instance(self, reference: str) -> Any:
        found = self.load(reference)
        return found() if isinstance(found, type) else found

    def grader(self, text: str | None) -> Any:
        if text is None:
            return None
        if REFERENCE.fullmatch(text):
            return self.load(text)
        return installed(shlex.split(text))

    def load(self, reference: str) -> Any:
        if not REFERENCE.fullmatch(reference):
            raise ValueError(f"{reference!r} is not of the form module:name or file.py:name")
        source, _, name = reference.rpartition(":")
        if source.endswith(".py") and not Path(source).is_file():
            raise ValueError(f"Cannot load {reference}: there is no file {source}")
        try:
            return getattr(self._module(source), name)
        except Exception as error:
            raise ValueError(f"Cannot load {reference}: {type(error).__name__}: {error}") from None

    def _module(self, source: str) -> ModuleType:
        if source.endswith(".py"):
            path = Path(source).resolve()
            self._add_folder(path.parent, but=path.stem)
            return _import_file(path)
        if PathFinder.find_spec(source.partition(".")[0], [str(Path.cwd())]):
            self._add_folder(Path.cwd())
        return import_module(source)

    def _add_folder(self, folder: Path, but: str = "") -> None:
        """Lets its modules be imported, unless an import of one would give another folder's."""
        others = [str(other) for other in self._folders - {folder}]
        for name in {module.name for module in pkgutil.iter_modules([str(folder)])} - {but}:
            taken = _file_of(name)
            specs = (PathFinder.find_spec(name, [other]) for other in others)
            if taken and any(spec and spec.origin == taken for spec in specs):
                raise ImportError(f"{folder} has a module {name}, but that name means {taken}. Rename one.")
        self._folders.add(folder)
        sys.path.insert(0, str(folder))


def _import_file(path: Path) -> ModuleType:
    """Once, and under its own name where that is free, so that its neighbours import the same module."""
    name = path.stem
    if name in sys.modules and _file_of(name) != str(path):
        name += "_" + sha256(bytes(path)).hexdigest()[:12]
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _file_of(module: str) -> str | None:
    return getattr(sys.modules.get(module), "__file__", None)


def installed(command: Sequence[str]) -> Sequence[str]:
    if not command or shutil.which(command[0]) is None:
        raise ValueError(f"Cannot run {shlex.join(command[:1])}: it is not on the PATH, or not executable")
    return command
