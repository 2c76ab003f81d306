"""Whatever the manual points to is there."""

import re
from pathlib import Path

import pytest
import yaml

from placerd.daemon.config.file import KEYS

REPOSITORY = Path(__file__).parents[1]
PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


@each_page
def test_modules_that_are_named_exist(page):
    named = re.findall(r"`(\w+/[\w/]+\.py)`", prose(page))
    assert [name for name in named if not (REPOSITORY / name).exists()] == []


@each_page
def test_make_targets_exist_and_are_in_the_help(page):
    listed = re.findall(r"^([\w-]+):.*## ", (REPOSITORY / "Makefile").read_text(), re.MULTILINE)
    named = re.findall(r"(?:^|`)make ([\w-]+)", page.read_text(), re.MULTILINE)
    assert set(named) <= set(listed)


@each_page
def test_config_examples_use_keys_that_exist(page):
    sections = {key.partition(".")[0] for key in KEYS}
    examples = re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
    used = {
        f"{section}.{key}"
        for example in map(yaml.safe_load, examples)
        for section in sections.intersection(example if isinstance(example, dict) else ())
        for key in example[section]
    }
    assert used <= set(KEYS)
