"""Loads what a user names as `file.py:name`."""

import contextlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from placerd.core.errors import PlacerdError


def load_module(path: Path, name: str) -> ModuleType:
    """Run a file, which may import its neighbours. Users' pickles hold the module's `name`."""
    module_spec = importlib.util.spec_from_file_location(name, path)
    if not (module_spec and module_spec.loader and path.is_file()):
        raise PlacerdError(f"there is no Python file {path}")
    # Dataclasses look their module up while they are being defined.
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    sys.path.append(str(path.parent))
    module_spec.loader.exec_module(module)
    return module


def load_function(spec: str) -> Callable[..., Any]:
    file_name, _, function_name = spec.rpartition(":")
    path = Path(file_name).resolve()
    with blamed_on(spec):
        module = load_module(path, f"placerd_user_{path.stem}")
    function: Callable[..., Any] | None = getattr(module, function_name, None)
    if not callable(function):
        raise PlacerdError(f"{path} has no function {function_name!r}")
    return function


@contextlib.contextmanager
def blamed_on(spec: str) -> Iterator[None]:
    """Turn an exception into one line that says where in the user's file it came from."""
    try:
        yield
    except (Exception, SystemExit) as error:
        path = str(Path(spec.rpartition(":")[0]).resolve())
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
        where = f", line {lines[-1]}" if lines else ""
        kind = "" if type(error) is PlacerdError and not lines else f"{type(error).__name__}: "
        raise PlacerdError(f"{spec}{where}: {kind}{error}") from error
