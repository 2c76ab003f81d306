"""The rules for the source tree that ruff and import-linter cannot check."""

import re
import tomllib
from collections import defaultdict
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
SETUPTOOLS = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["setuptools"]


def test_no_two_classes_have_one_name():
    files = defaultdict(list)
    for folder in SETUPTOOLS["package-dir"].values():
        for path in (REPOSITORY / folder).rglob("*.py"):
            for name in re.findall(r"^class (\w+)", path.read_text(), re.MULTILINE):
                files[name].append(str(path.relative_to(REPOSITORY)))
    assert files
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
