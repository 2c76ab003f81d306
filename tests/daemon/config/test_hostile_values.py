"""Values that must not be shown, and values that must not be expanded."""

import json
import random

import pytest

from placerd.core.errors import ConfigError
from placerd.daemon.config.file import KEYS, load_config, masked, parse_config
from tests.support.addresses import SECRET_WORDS, typed_addresses
from tests.support.system import placerd

LAYOUTS = [
    "source:\n  uri: {}",
    "source:\n  uri: '{}'",
    "source: {{uri: {}}}",
    "source:\n  uri:{}",
    "source:\n  uri = {}\n  loop: true",
    "source:\n  url: {}",
    "source:\n  {}: 1",
    "source: {}",
]


def test_no_password_is_in_an_error_or_in_the_config_as_shown(tmp_path):
    dice = random.Random(0)
    for uri in typed_addresses(dice, 2000):
        text = "pipeline: {model: m.onnx}\n" + dice.choice(LAYOUTS).format(uri)
        try:
            said = json.dumps(masked(parse_config(text, tmp_path / "config.yaml")))
        except ConfigError as error:
            said = str(error)
        assert not any(word in said for word in SECRET_WORDS), text


@pytest.mark.parametrize("uri", ["rtsp://admin:Walnut@cam/live", "rtsp:/cam/pw=Walnut"])
def test_an_address_under_the_wrong_key_is_in_no_error(tmp_path, uri):
    path, errors = tmp_path / "config.yaml", []
    for key in KEYS:
        path.write_text("{}:\n  {}: {}".format(*key.split("."), uri))
        try:
            load_config(path, check_files=True, environ={})
        except ConfigError as error:
            errors.append(str(error))
    assert len(errors) > len(KEYS) / 2
    assert [error for error in errors if "walnut" in error.lower()] == []


def test_a_folder_that_looks_like_an_address_is_still_a_folder(tmp_path):
    (tmp_path / "door@10:00").mkdir()
    text = "pipeline: {model: m.onnx}\nsource:\n  uri: door@10:00"
    assert parse_config(text, tmp_path / "config.yaml").source.uri == f"{tmp_path}/door@10:00"


def test_check_warns_of_a_mistyped_address_and_refuses_unreadable_labels(tmp_path):
    (tmp_path / "m.onnx").touch()
    (tmp_path / "names.txt").write_text("cat")
    path = tmp_path / "config.yaml"
    path.write_text(
        "pipeline: {model: m.onnx}\nsource: {uri: 'rtsp:/me:Walnut@cam', labels: names.txt}"
    )
    done = placerd("check", "-c", path, "--json")
    assert json.loads(done.stdout)["source"]["uri"] == "rtsp:/***"
    assert "source.uri is a mistyped address" in done.stderr
    (tmp_path / "names.txt").write_bytes(b"\0\1\2")
    done = placerd("check", "-c", path)
    assert done.returncode != 0
    assert "names.txt" in done.stderr


WIDE = "{a: &a [" + "1, " * 3000 + "], " + ", ".join(f"k{n}: *a" for n in range(3000)) + "}"
LONG = "[&a " + "x" * 3000 + ", *a" * 3000 + "]"
DEEP = "[&a0 [x]" + "".join(f", &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)) + "]"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        pytest.param("pipeline.input_shapes", WIDE, id="wide"),
        pytest.param("cluster.peers", LONG, id="long"),
        pytest.param("source.mean", DEEP, id="deep"),
        pytest.param("pipeline.providers", "&a [*a]", id="endless"),
    ],
)
def test_aliases_that_expand_without_bound_are_refused(tmp_path, key, value):
    with pytest.raises(ConfigError, match=f":2: {key}: is too large.*aliases"):
        parse_config("{}:\n  {}: {}".format(*key.split("."), value), tmp_path / "config.yaml")


def test_an_ordinary_alias_works(tmp_path):
    config = parse_config("pipeline: {input_shapes: {a: &s [1, 2], b: *s}}", tmp_path / "c.yaml")
    assert config.pipeline.input_shapes == {"a": (1, 2), "b": (1, 2)}
