import stat
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from msgspec.structs import replace

from placerd.admin.config_edit import with_value
from placerd.admin.install_files import BadChoiceError, Choices, Layout, configure, packaged
from placerd.cli.install import install
from placerd.core.errors import PlacerdError
from placerd.daemon.config.file import changed_keys, load_config, parse_config
from placerd.daemon.config.secrets import read_key
from tests.support.models import tiny_cnn

INSTALL_SH = Path(__file__).parents[2] / "install.sh"


@pytest.fixture
def layout(tmp_path):
    return Layout(config=tmp_path / "etc/config.yaml", models=tmp_path / "models")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# only a comment",
        "node:\n  id: a\n",
        "{node: {id: a}}",
        "mqtt:\nnode: {id: a}\n",
        "mqtt:   # later\n",
        "mqtt: {}\n",
        "mqtt: {port: 1}\n",
        "mqtt:\n    port: 1\n",
        "mqtt:\n  host:\n  port: 1\n",
        "mqtt:\n  host: # later\n",
        "# 70 °C\nmqtt:\n  host: 'old'   # the broker\n",
        "mqtt:\n  host:\n    old\n",
        packaged("config.yaml"),
    ],
)
def test_an_edit_changes_one_key_and_keeps_the_comments(text):
    edited = with_value(text, "mqtt.host", "broker")
    before, after = parse_config(text, Path("c")), parse_config(edited, Path("c"))
    assert after == replace(before, mqtt=replace(before.mqtt, host="broker"))
    assert edited.count("#") == text.count("#")


def test_an_edited_value_stays_text():
    name = 'a"\\ #: {x}, é'
    assert parse_config(with_value("", "mqtt.username", name), Path("c")).mqtt.username == name


def test_a_first_node_gets_a_config_and_a_private_key_of_its_own(layout, tmp_path):
    other = Layout(config=tmp_path / "other/config.yaml")
    assert configure(layout, Choices()) == [layout.key]
    configure(other, Choices())
    keys = {read_key(load_config(each.config, check_files=True)) for each in (layout, other)}
    assert len(keys) == 2
    assert stat.S_IMODE(layout.key.stat().st_mode) == 0o400


def test_a_second_node_takes_the_broker_the_login_and_the_key(layout, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("k" * 40 + "\n")
    login = {"mqtt_username": "pi", "mqtt_password_file": secret}
    configure(layout, Choices(node_id="007", broker="[fd00::1]:8883", key_file=secret, **login))
    secret.unlink()
    config = load_config(layout.config, check_files=True)
    assert (config.node.id, config.mqtt.host, config.mqtt.port) == ("007", "fd00::1", 8883)
    assert read_key(config) == layout.password.read_bytes() == b"k" * 40


def test_running_again_changes_only_what_is_named(layout, tmp_path):
    configure(layout, Choices(broker="old:8883"))
    layout.config.write_bytes(layout.config.read_bytes().replace(b"\n", b"\r\n") + b"# mine")
    layout.config.chmod(0o640)
    files, config = files_in(tmp_path), load_config(layout.config)
    assert configure(layout, Choices()) == []
    assert files_in(tmp_path) == files

    configure(layout, Choices(broker="new"))
    assert changed_keys(config, load_config(layout.config)) == ["mqtt.host"]
    assert layout.config.read_text().endswith("# mine\n")
    assert stat.S_IMODE(layout.config.stat().st_mode) == 0o640


def test_a_model_is_copied_with_its_external_weights(layout, tmp_path):
    source = tmp_path / "my net.onnx"
    model = onnx.load(tiny_cnn(tmp_path / "whole.onnx"))
    onnx.save(model, source, save_as_external_data=True, location="w.bin", size_threshold=64)
    configure(layout, Choices(model=source))
    (tmp_path / "w.bin").unlink()

    paths = (load_config(layout.config).pipeline.model, tmp_path / "whole.onnx")
    copy, whole = map(onnxruntime.InferenceSession, paths)
    frame = {"input": np.ones(whole.get_inputs()[0].shape, np.float32)}
    np.testing.assert_array_equal(copy.run(None, frame), whole.run(None, frame))


@pytest.mark.parametrize(
    ("choice", "said"),
    [
        ({"node_id": "all"}, "reserved"),
        ({"broker": "mqtt://pi"}, "--broker"),
        ({"key_file": "junk"}, "needs at least 32"),
        ({"model": "junk"}, "cannot use the model"),
        ({"mqtt_password_file": "junk"}, "needs mqtt.username"),
    ],
)
def test_a_bad_choice_changes_nothing(layout, tmp_path, choice, said):
    (tmp_path / "junk").write_text("junk")
    configure(layout, Choices())
    files = files_in(tmp_path)
    choice = {name: tmp_path / v if v == "junk" else v for name, v in choice.items()}
    with pytest.raises(PlacerdError, match=said):
        configure(layout, Choices(**{"broker": "new", **choice}))
    assert files_in(tmp_path) == files


def test_a_bad_choice_is_not_blamed_on_a_line_of_the_config(layout):
    with pytest.raises(BadChoiceError, match=r"^node\.id: 'my pi' cannot be a name"):
        configure(layout, Choices(node_id="my pi"))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--broker --lean", "--broker needs a value"),
        ("--broker mqtt://pi1", "not a URL"),
        ("--model .", "there is no file"),
        ("--key-file=absent", "there is no file"),
        ("--leen", "unknown option"),
    ],
)
@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_install_sh_names_a_mistake_before_it_downloads(shell, arguments, said, tmp_path):
    # With --help last, a mistake that got through would still install nothing.
    command = [shell, INSTALL_SH, *arguments.split(), "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=tmp_path)
    assert done.returncode == 2
    assert said in done.stderr


def test_install_sh_offers_every_option_of_placerd_install():
    usage = subprocess.run([INSTALL_SH, "--help"], capture_output=True, text=True, check=True)
    for option in install.params:
        assert f"  {option.opts[0]} " in usage.stdout
        assert option.help in usage.stdout
