"""The references for the config, the metrics and the problems say what the code does."""

import re
from pathlib import Path

import pytest
from msgspec import inspect as schema

from placerd.core.names import BUILT_IN_POLICIES
from placerd.daemon.config.config import Config
from placerd.daemon.config.file import KEYS, parse_config
from placerd.daemon.config.reload import RELOADABLE_KEYS
from placerd.daemon.config.rules import TASKS
from placerd.daemon.status.metric_families import metric_families
from tests.support.statuses import GUEST, busy_totals, head_status

REPOSITORY = Path(__file__).parents[1]


def table(page, first_heading):
    """Each row's other cells, by its first. A long table may be split under several headings."""
    blocks = (REPOSITORY / "docs" / page).read_text().split("\n\n")
    parts = [block for block in blocks if block.startswith(f"| {first_heading} |")]
    lines = [line for part in parts for line in part.splitlines()[2:]]
    rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0].strip("`"): row[1:] for row in rows}


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def choices(kind):
    if isinstance(kind, schema.UnionType):
        return [choice for each in kind.types for choice in choices(each)]
    return kind.values if isinstance(kind, schema.LiteralType) else []


def test_the_config_reference_has_every_key_with_its_default_and_choices():
    rows = table("config.md", "Key")
    assert sorted(rows) == sorted(KEYS)
    named = {"control.policy": BUILT_IN_POLICIES, "source.task": TASKS}
    for key, (default, _, meaning) in rows.items():
        text = "{}:\n  {}: {}".format(*key.split("."), default.strip("`"))
        assert parse_config(text, Path("config.yaml")) == Config(), key
        assert set(named.get(key) or choices(KEYS[key])) <= set(quoted(meaning)), key


def test_the_config_reference_knows_which_keys_reload():
    rows = table("config.md", "Key")
    assert {key for key, row in rows.items() if row[1] == "reload"} == set(RELOADABLE_KEYS)


def test_the_metrics_reference_has_every_metric_with_its_type_and_labels():
    served = {
        family.name + "_total" * (family.type == "counter"): (
            family.type,
            [label for label in family.samples[0].labels if label != "le"],
        )
        for family in metric_families(head_status(guests=(GUEST,)), busy_totals())
    }
    rows = table("metrics.md", "Metric")
    assert {name: (kind, quoted(labels)) for name, (kind, labels, _) in rows.items()} == served


def test_the_metrics_reference_has_every_alert():
    rules = (REPOSITORY / "monitoring/placerd-alerts.yml").read_text()
    assert list(table("metrics.md", "Alert")) == re.findall(r"alert: (\w+)", rules)


def test_every_problem_code_is_explained():
    sources = (
        path.read_text()
        for package in ("admin", "controllers", "daemon", "pipeline", "web")
        for path in (REPOSITORY / package).rglob("*.py")
    )
    codes = {code for source in sources for code in re.findall(r'\bcode="(\w+)"', source)}
    rows = [*table("troubleshooting.md", "Code"), *table("boards.md", "Code")]
    assert codes == {code for row in rows for code in re.findall(r"\w+", row)}


@pytest.mark.parametrize("path", ["placerd-alerts.yml", "grafana/placerd.json"])
def test_alerts_and_panels_use_only_metrics_that_exist(path):
    used = set(re.findall(r"placerd_\w+", (REPOSITORY / "monitoring" / path).read_text()))
    families = metric_families(head_status(guests=(GUEST,)), busy_totals())
    assert used <= {sample.name for family in families for sample in family.samples}
