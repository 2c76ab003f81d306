"""All that release 0.1.0 offered to other programs is still there. Additions are welcome.

When one of these fails, change the code: the files in fixtures/surface describe a release, and
so never change.
"""

import json
from pathlib import Path

import msgspec
import pytest
import yaml

from placerd.daemon.config.file import load_config, masked, parse_config
from placerd.daemon.config.reload import RELOADABLE_KEYS
from placerd.daemon.mqtt.home_assistant import discovery_messages
from placerd.daemon.mqtt.protocol import Announcement, LeaseOffer
from placerd.daemon.status.metric_families import metric_families
from placerd.daemon.status.status import Status
from placerd.pipeline.protocol.link_messages import LinkMessage
from tests.compat import surface
from tests.compat.samples import FIXTURES, losses
from tests.support.statuses import busy_totals, head_status

CONFIG_PATH = Path("/etc/placerd/config.yaml")


def released(name):
    return json.loads((FIXTURES / f"surface/{name}.json").read_text())


def assert_kept(name, present):
    found = surface.breaks(released(name), present)
    assert not found, "\n".join(found)


def test_public_python_names_can_be_used_as_before():
    assert_kept("python", surface.python_names())


def test_environments_keep_their_ids_and_spaces():
    assert_kept("environments", surface.environments())


def test_subcommands_and_flags_can_be_used_as_before():
    assert_kept("command-line", surface.command_line())


def test_metrics_keep_their_types_and_labels():
    assert_kept("metrics", surface.metrics(metric_families(head_status(), busy_totals())))


def test_messages_between_nodes_gain_only_optional_fields():
    assert_kept(
        "messages", surface.messages(announce=Announcement, plan=LeaseOffer, link=LinkMessage)
    )


def test_a_state_is_read_and_written_with_all_its_fields():
    state = released("state")
    assert losses(state, json.loads(msgspec.json.encode(msgspec.convert(state, Status)))) == []


def test_home_assistant_entities_keep_their_topics_and_ids():
    """With another id, an entity would lose its history and drop out of automations."""
    expected = released("home-assistant")
    messages = discovery_messages(parse_config(expected["config"], CONFIG_PATH))
    ids = {topic: json.loads(text)["unique_id"] for topic, text in messages.items() if text}
    assert losses(expected["ids"], ids) == []


def test_every_config_key_keeps_its_meaning():
    config = released("config")
    assert losses(config["meaning"], masked(parse_config(config["every key"], CONFIG_PATH))) == []


def test_every_config_key_can_come_from_the_environment(tmp_path):
    text, path = released("config")["every key"], tmp_path / "config.yaml"
    path.touch()
    environ = {
        f"PLACERD_{section}_{key}".upper(): value if isinstance(value, str) else json.dumps(value)
        for section, keys in yaml.safe_load(text).items()
        for key, value in keys.items()
    }
    # A relative path in a variable starts from the working folder.
    expected = parse_config(text, Path.cwd() / "config.yaml")
    assert masked(load_config(path, environ=environ)) == masked(expected)


def test_config_keys_keep_their_defaults():
    defaults = released("config")["defaults"]
    # It may be left open, for a model whose metadata names its task.
    del defaults["source"]["task"]
    assert losses(defaults, masked(parse_config("", CONFIG_PATH))) == []


def test_config_keys_keep_their_choices():
    for key, choices in released("config")["choices"].items():
        section, name = key.split(".")
        for choice in choices:
            config = parse_config(json.dumps({section: {name: choice}}), CONFIG_PATH)
            assert masked(config)[section][name] == choice, key


def test_config_keys_can_still_be_reloaded():
    assert set(released("config")["reloadable"]) <= set(RELOADABLE_KEYS)


def original(path, timeout_s=5, *, retries=0): ...
def longer(path, timeout_s=5, model=None, *, retries=0, log=None): ...
def easier(path=None, timeout_s=5, retries=0): ...
def inserted(path, model=None, timeout_s=5, *, retries=0): ...
def renamed(file, timeout_s=5, *, retries=0): ...
def demanding(path, timeout_s=5, *, retries): ...
def impatient(path, timeout_s=1, *, retries=0): ...
def shorter(path, timeout_s=5): ...


@pytest.mark.parametrize(
    "later", [longer, easier, inserted, renamed, demanding, impatient, shorter]
)
def test_only_a_change_that_callers_would_notice_is_a_break(later):
    found = surface.breaks({"f": surface.signature(original)}, {"f": surface.signature(later)})
    assert bool(found) == (later not in (longer, easier))
