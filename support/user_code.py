"""Loads the function that a user names as `file.py:function`."""

import contextlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from placerd.core.errors import PlacerdError


def load_function(spec: str) -> Callable[..., Any]:
    """Run the file, which may import its neighbours, and return one of its functions."""
    file_name, _, function_name = spec.rpartition(":")
    path = Path(file_name).resolve()
    module_spec = importlib.util.spec_from_file_location(f"placerd_user_{path.stem}", path)
    if not (module_spec and module_spec.loader and path.is_file()):
        raise PlacerdError(f"{spec}: there is no Python file {path}")
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    sys.path.append(str(path.parent))
    with blamed_on(spec):
        module_spec.loader.exec_module(module)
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
        raise PlacerdError(f"{spec}{where}: {type(error).__name__}: {error}") from error
