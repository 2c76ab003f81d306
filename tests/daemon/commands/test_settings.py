"""What `set` may change, what outlasts a restart, and what `unset` takes back."""

import json

import pytest

from placerd.core.board import Caps
from placerd.core.errors import PlacerdError
from placerd.daemon.commands.commands import SET_KEYS, Set
from placerd.daemon.commands.settings import Settings
from placerd.daemon.config.config import Config, HardwareConfig, NodeConfig

HARDWARE = HardwareConfig(max_power_w=6, min_frequency_mhz=700, max_frequency_mhz=1400)
MODELS = {"people": {"file": "people.onnx", "max_fps": 10}, "birds": {"file": "birds.onnx"}}
# As the first release with `persist` wrote it.
VERSION_1 = {"version": 1, "node": {"max_power_w": 4.5}, "models": {"birds": {"max_fps": 2.0}}}


def start(folder, **sections):
    sections = {"hardware": HARDWARE, "models": MODELS} | sections
    settings = Settings(Config(node=NodeConfig(state_dir=folder), **sections))
    settings.restore()
    return settings


def change(settings, **keys):
    command = Set(**keys)
    changes = settings.checked_changes(command)
    if command.persist:
        settings.persist(changes, command.model)
    settings.change(changes, command.model)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"max_power_w": 6.5}, "above the config's 6 W"),
        ({"max_power_w": None}, "above the config's 6 W"),
        ({"max_frequency_mhz": 1500}, "above the config's 1400 MHz"),
        ({"max_frequency_mhz": 600}, "below the config's min_frequency_mhz, 700"),
        ({"max_frequency_mhz": 1.2}, "in MHz"),
        ({"max_fps": 11, "model": "people"}, "people cannot be set above the config's 10"),
        ({"max_fps": 11}, "people cannot be set above the config's 10"),
        ({"max_power_w": 4, "model": "birds"}, "the whole board's"),
        ({"persist": True}, "needs a key"),
    ],
)
def test_a_cap_cannot_be_loosened_or_misplaced(tmp_path, keys, complaint):
    with pytest.raises(PlacerdError, match=complaint):
        change(start(tmp_path), **keys)


def test_only_what_was_persisted_outlasts_a_restart_until_it_is_unset(tmp_path):
    settings = start(tmp_path)
    change(settings, max_frequency_mhz=1000)
    assert not list(tmp_path.iterdir())
    change(settings, max_power_w=4.5, persist=True)
    change(settings, max_fps=2.0, model="birds", persist=True)
    change(settings, max_power_w=5)
    assert settings.caps == Caps(max_power_w=5, max_frequency_khz=1_000_000)
    assert json.loads((tmp_path / "overrides.json").read_text()) == VERSION_1

    settings = start(tmp_path)
    assert settings.caps == Caps(max_power_w=4.5, max_frequency_khz=1_400_000)
    assert (settings.max_fps("birds"), settings.max_fps("people")) == (2, 10)
    settings.unset({"max_power_w"}, None)
    assert settings.overrides == start(tmp_path).overrides == {"models": {"birds": {"max_fps": 2}}}
    settings.unset(SET_KEYS, None)
    assert settings.overrides == start(tmp_path).overrides == {}


def test_a_config_that_has_become_tighter_than_a_saved_cap_wins(tmp_path):
    (tmp_path / "overrides.json").write_text(json.dumps(VERSION_1))
    assert start(tmp_path, hardware=HardwareConfig(max_power_w=4)).caps.max_power_w == 4


def test_a_saved_cap_waits_for_a_model_that_is_out_of_the_config(tmp_path):
    (tmp_path / "overrides.json").write_text(json.dumps(VERSION_1))
    settings = start(tmp_path, models={"people": MODELS["people"]})
    change(settings, objective="energy", persist=True)
    settings.adopt(start(tmp_path).config)
    assert settings.max_fps("birds") == start(tmp_path).max_fps("birds") == 2


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\x00",
        b'{"version": 2, "caps": []}',
        b'{"version": 1, "node": {"max_power_w": -1}}',
        b'{"version": 1, "node": {"policy": "mine.py:Mine"}}',
        b'{"version": 1, "max_power_w": 4}',
        b'{"version": 1, "node": {"model": "birds", "max_fps": 2}}',
        b'{"version": 1, "models": {"birds": {"max_power_w": 4}}}',
    ],
)
def test_a_file_that_cannot_be_read_is_a_problem_and_is_kept(tmp_path, content):
    (tmp_path / "overrides.json").write_bytes(content)
    settings = start(tmp_path)
    assert [problem.code for problem in settings.problems] == ["overrides_unreadable"]
    assert settings.overrides == {}
    change(settings, max_power_w=4, persist=True)
    assert not settings.problems
    assert start(tmp_path).overrides == {"max_power_w": 4}
    assert (tmp_path / "overrides.unreadable").read_bytes() == content


def test_a_cap_that_cannot_be_saved_is_refused_whole(tmp_path):
    (tmp_path / "file").touch()
    settings = start(tmp_path / "file")
    with pytest.raises(PlacerdError, match="cannot write"):
        change(settings, max_power_w=4, persist=True)
    assert settings.overrides == {}


def test_unset_names_the_keys_that_it_takes(tmp_path):
    with pytest.raises(PlacerdError, match=r"max_power_w.*not 'max_watts'"):
        start(tmp_path).unset({"max_watts"}, None)


def test_unset_does_not_pretend_to_free_one_model_of_a_cap_on_all(tmp_path):
    settings = start(tmp_path)
    change(settings, max_fps=3)
    with pytest.raises(PlacerdError, match="max_fps was set for every model"):
        settings.unset({"max_fps"}, "birds")
    change(settings, max_fps=1, model="birds")
    settings.unset({"max_fps"}, "birds")
    assert settings.max_fps("birds") == 3
