import pytest

from placerd.core.errors import ConfigError
from placerd.daemon.config.config import ClusterConfig, Config, MqttConfig
from placerd.daemon.config.file import load_config
from placerd.daemon.config.secrets import read_key, read_mqtt_password

KEY = "0123456789abcdef" * 4


@pytest.fixture(autouse=True)
def credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    return tmp_path


def config_with(path, secret):
    path.write_bytes(secret)
    return Config(cluster=ClusterConfig(key_file=path), mqtt=MqttConfig(password_file=path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_a_pasted_secret_is_the_same_however_it_was_saved(tmp_path, encoding, ending):
    config = config_with(tmp_path / "secret", (KEY + ending).encode(encoding))
    assert (read_key(config), read_mqtt_password(config)) == (KEY.encode(), KEY)


def test_a_binary_key_keeps_every_byte(tmp_path):
    key = b" " + bytes(range(200, 240)) + b"\n"
    assert read_key(config_with(tmp_path / "secret", key)) == key


def test_a_short_key_is_refused_without_being_shown(tmp_path):
    with pytest.raises(ConfigError, match="7 bytes and needs at least 32") as caught:
        read_key(config_with(tmp_path / "secret", b"hunter2"))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("content", [b"", b"me\nhunter2\n", b"\xe9"])
def test_a_password_file_must_hold_one_line_of_text(tmp_path, content):
    with pytest.raises(ConfigError, match="password"):
        read_mqtt_password(config_with(tmp_path / "secret", content))


def test_systemd_credentials_stand_in_for_files(credentials):
    assert (read_key(Config()), read_mqtt_password(Config())) == (None, None)
    (credentials / "cluster.key").write_text(KEY)
    (credentials / "mqtt.password").write_text(" two words \n")
    assert (read_key(Config()), read_mqtt_password(Config())) == (KEY.encode(), " two words ")


@pytest.mark.parametrize(
    ("current", "previous", "words"),
    [(None, "k" * 32, "needs a new key"), ("n" * 32, "short", "needs at least 32")],
)
def test_a_previous_key_that_cannot_be_used_is_named(tmp_path, current, previous, words):
    (tmp_path / "new.key").write_text(current or "")
    (tmp_path / "old.key").write_text(previous)
    path = tmp_path / "config.yaml"
    key_file = "new.key" if current else "null"
    path.write_text(f"cluster:\n  key_file: {key_file}\n  previous_key_file: old.key\n")
    with pytest.raises(ConfigError, match=rf":3: .*previous_key_file.*{words}"):
        load_config(path, check_files=True)
