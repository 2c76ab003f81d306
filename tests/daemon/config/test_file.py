import json
import socket
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from placerd.core.errors import ConfigError
from placerd.daemon.config import file as config_file
from placerd.daemon.config.config import Config
from placerd.daemon.config.file import KEYS, changed_keys, masked, salvage_config
from placerd.daemon.config.models import models_of
from placerd.support.addresses import Address, parse_address
from tests.support.system import placerd

REPOSITORY = Path(__file__).parents[3]
CLEAN = "# at most 70 °C\nnode:\n  id: porch\ncontrol:\n  period_s: 0.5\n  objective: energy\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.yaml"


@pytest.fixture
def load(path):
    def load(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return config_file.load_config(path, **{"environ": {}, **options})

    return load


@pytest.fixture
def refusal(load):
    def refusal(content, **options):
        with pytest.raises(ConfigError) as caught:
            load(content, **options)
        return str(caught.value)

    return refusal


def test_the_shipped_file_gives_every_key_at_its_default(load):
    text = (REPOSITORY / "config.yaml").read_text()
    sections = yaml.safe_load(text)
    written = [f"{section}.{key}" for section, keys in sections.items() for key in keys or ()]
    assert sorted(written) == sorted(KEYS)
    assert load(text) == Config()


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "mqtt:\nnode: ~\ncontrol: {}\n"])
def test_an_empty_file_or_section_means_the_defaults(load, text):
    assert load(text) == Config()


def test_only_the_default_file_may_be_absent(path, monkeypatch):
    monkeypatch.setattr(config_file, "DEFAULT_CONFIG_PATH", path)
    assert config_file.load_config(None, environ={}) == Config()
    with pytest.raises(ConfigError, match="No such file"):
        config_file.load_config(path)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace("  ", "\N{NO-BREAK SPACE}" * 2),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("0.5", '"0.5"'),
        CLEAN.replace("0.5", "5e-1"),
        CLEAN.replace("energy", "Energy"),
        json.dumps(yaml.safe_load(CLEAN)),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(load, saved):
    assert load(saved) == load(CLEAN) != Config()


@pytest.mark.parametrize("name", ["7", "007", "1.10", "1e3", "no", "2024-01-01"])
def test_a_name_is_kept_as_written(load, name):
    config = load(f"node:\n  id: {name}\ncluster:\n  peers: [{name}]")
    assert (config.node.id, config.cluster.peers) == (name, (name,))


def test_off_is_a_choice_or_a_boolean_according_to_its_key(load):
    mqtt = load("mqtt: {commands: off, tls: On, home_assistant: off}").mqtt
    assert (mqtt.commands, mqtt.tls, mqtt.home_assistant) == ("off", True, False)


def test_null_turns_off_what_can_be_off_and_is_the_default_elsewhere(load):
    config = load("metrics: {listen: ~}\nnode: {id: null}\nmqtt:\n  port:\n")
    assert config.metrics.listen is None
    assert (config.node.id, config.mqtt.port) == (socket.gethostname(), 1883)


def test_paths_start_at_the_file_or_at_home(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    config = load(
        "pipeline: {model: ~/net.onnx}\ncluster: {key_file: keys/k}\n"
        "control: {policy: 'Mine.py:Mine'}\nsource: {uri: pictures}\n"
    )
    assert config.pipeline.model == Path("/home/someone/net.onnx")
    assert config.cluster.key_file == tmp_path / "keys/k"
    assert config.control.policy == f"{tmp_path}/Mine.py:Mine"
    assert config.source.uri == f"{tmp_path}/pictures"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("control:\n  temprature_limit_c: 70", "unknown key; did you mean temperature_limit_c?"),
        ("control:\n  period: 2", "control.period: unknown key; did you mean period_s?"),
        ("\ncontorl: {}", "contorl: unknown section; did you mean control?"),
        ("control:\n  model: a.onnx", "indent `model:` under the section pipeline"),
        ("control:\npolicy: local", "indent `policy:` under the section control"),
        ("control:\n  mqtt: {}", "must not be indented"),
        ("control: {}\ncontrol: {}", "control: repeated from line 1"),
        ("mqtt: {port: 1,\n  port: 2}", "mqtt.port: repeated from line 1"),
        ("control:\n\tpolicy: local", "tab"),
        ("control:\n  policy:\tlocal", "tab"),
        ("\n```yaml\nnode: {}\n```", "remove the ``` lines"),
        ("control:\n  policy:local", "space after each colon"),
        ("control:\n  period_s: 0,5", "control.period_s: '0,5' is not a number; write a decimal"),
        ("\ncontrol: {period_s: 1,5}", "decimal comma"),
        ("source:\n  mean: [0,4, 0,4, 0,4]", "decimal comma"),
        ("control:\n  temperature_limit_c: 70°C", "leave the unit out"),
        ("control:\n  temperature_limit_c: 167", "the most is 110"),
        ("control:\n  period_s: nan", "not a number"),
        ("control:\n  objective: enrgy", "did you mean energy?"),
        ("control:\n  policy: foresight", "file.py:Class"),
        ("pipeline:\n  threads: many", "(or write auto)"),
        ("pipeline:\n  threads: 1.5", "not a whole number"),
        ("pipeline:\n  target_fps: 0", "must be above 0"),
        ("agent:\n  learn: maybe", "neither true nor false"),
        ("hardware:\n  max_frequency_mhz: 1500000", "looks like kHz; did you mean 1500?"),
        ("hardware:\n  max_frequency_mhz: 1.5", "looks like GHz; did you mean 1500?"),
        ("hardware:\n  min_frequency_mhz: 900\n  max_frequency_mhz: 800", "is above"),
        ("node:\n  id: all", "reserved"),
        ("node:\n  id: a/#", "cannot be a name"),
        ("node:\n  id: \u201cporch\u201d", "curly quote"),
        (f"node:\n  runtime_dir: /{'x' * 100}", "too long"),
        ("cluster:\n  name: ../up", "cannot be a name"),
        ("metrics:\n  listen: 10847", "expected host:port"),
        ("metrics:\n  listen: [::]:10847", "put an IPv6 address in quotes"),
        ("mqtt:\n  host: broker:1883", "mqtt.port"),
        ("mqtt:\n  host: !secret broker", "tags are not supported"),
        ("mqtt:\n  ca_file: ca.pem", "set mqtt.tls"),
        ("mqtt:\n  host: 'open\n  port: 1", "quotes"),
        ("source:\n  uri: /dev/video0", "set pipeline.model"),
        ("models: {default: {file: a}}\npipeline: {model: b}", "keep only one"),
        ("models:\n  a/b: {file: a}", "leave out /, + and #"),
        ("models:\n  'a#': {file: a}", "leave out /, + and #"),
        ("models:\n  ' ': {file: a}", "cannot be a name"),
        ("models:\n  birds: {top_k: 1}", "models.birds: has no ONNX file"),
        ("models:\n  birds: birds.onnx", "`birds: {file: ...}`"),
        ("models:\n  file: birds.onnx", "`a_name: {file: ...}`"),
        ("models:\n  - birds: {file: a}", "no dash in front"),
        ("models:\n  birds: {model: a}", "models.birds.model: unknown key; did you mean file?"),
        ("models:\n  birds: {file: a, lables: b}", "did you mean labels?"),
        ("models:\n  birds: {file: a, uri: b}", "under the section source"),
        ("models:\n  v1.2: {file: a, top_k: 0}", "models.v1.2.top_k: 0 is too low"),
        ("models: {a: {file: a},\n  a: {file: b}}", "models.a: repeated from line 1"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_fix(refusal, path, line, said):
    message = refusal(line)
    assert message.startswith(f"{path}:2: ")
    assert said in message


def test_all_mistakes_are_named_at_once(refusal):
    assert len(refusal("node: {idd: a}\nmqtt: {port: x, tls: y}").splitlines()) == 3


@pytest.mark.parametrize(
    "text",
    [
        "mqtt:\n  password: hunter2",
        "mqtt: {password:hunter2}",
        "mqtt:\n  host: mqtt://me:hunter2@broker",
        "mqtt:\n  password: 'hunter2",
        "mqtt:\n  password: *hunter2",
        "source:\n  task: rtsp://me:hunter2@camera",
    ],
)
def test_a_misplaced_password_is_not_repeated(refusal, text):
    assert "hunter2" not in refusal(text)


def test_the_environment_overrides_the_file(load):
    environ = {
        "PLACERD_CONTROL_PERIOD_S": "2",
        "PLACERD_NODE_ID": "",
        "PLACERD_CLUSTER_PEERS": "a, b",
        "PLACERD_PIPELINE_INPUT_SHAPES": "{x: [1, 3]}",
        "PLACERD_METRICS_LISTEN": "[::1]:9",
        "PLACERD_CHILD_LOG_LEVEL": "debug",
    }
    config = load(CLEAN, environ=environ)
    assert (config.control.period_s, config.control.objective) == (2, "energy")
    assert (config.node.id, config.cluster.peers) == (socket.gethostname(), ("a", "b"))
    assert (config.pipeline.input_shapes, config.metrics.listen) == ({"x": (1, 3)}, "[::1]:9")


def test_a_wrong_variable_is_named(refusal):
    message = refusal("", environ={"PLACERD_MQTT_HOTS": "a", "PLACERD_MQTT_PORT": "b"})
    assert "$PLACERD_MQTT_HOTS: names no config key; did you mean PLACERD_MQTT_HOST?" in message
    assert "$PLACERD_MQTT_PORT: mqtt.port: 'b' is not a number" in message


def test_files_are_only_looked_for_on_request(load, refusal, path):
    text = "pipeline:\n  model: gone.onnx"
    assert load(text).pipeline.model.name == "gone.onnx"
    assert refusal(text, check_files=True).startswith(f"{path}:2: pipeline.model: ")


def test_a_missing_file_of_a_named_model_is_named(refusal, path):
    message = refusal("models:\n  birds:\n    file: gone.onnx", check_files=True)
    assert message.startswith(f"{path}:3: models.birds.file: ")


@pytest.mark.parametrize(
    "text",
    [
        "models: {a: {file: config.yaml}, b: {file: gone}}",
        "models: {a: {file: config.yaml}, b: {file: config.yaml, labels: gone, task: gone.py:f}}",
        "models: {a: {file: config.yaml}}\npipeline: {model: gone}\nsource: {labels: gone}",
    ],
)
def test_a_missing_file_of_one_of_several_models_stops_check_but_no_daemon(load, refusal, text):
    assert "gone is not a file" in refusal(text, check_files=True)
    assert len(models_of(load(text, check_files=True, isolate_models=True))) == 2


@pytest.mark.parametrize(
    "text",
    [
        "pipeline: {model: gone}",
        "models: {a: {file: config.yaml, labels: gone}}",
        "models: {a: {file: gone}, b: {file: gone}}\nagent: {checkpoint: gone}",
        "models: {a: {file: config.yaml}, b: {file: 'rtsp://me:secret@camera/live'}}",
    ],
)
def test_other_missing_files_stop_a_daemon_too(refusal, text):
    message = refusal(text, check_files=True, isolate_models=True)
    assert "is not a file" in message
    assert "secret" not in message


def test_a_model_takes_what_it_leaves_out_from_the_other_sections(load, tmp_path):
    config = load(
        "control: {objective: energy}\npipeline: {model: a, target_fps: 5, threads: 2}\n"
        "source: {top_k: 3}\nmodels:\n"
        "  Vögel 2: {file: b, objective: Latency, target_fps: null, threads: null, task: yolo}"
    )
    assert [
        (name, m.file, m.objective, m.pipeline.target_fps, m.pipeline.threads, m.source.task)
        for name, m in models_of(config).items()
    ] == [
        ("default", tmp_path / "a", "energy", 5, 2, None),
        ("Vögel 2", tmp_path / "b", "latency", None, 2, "yolo"),
    ]
    assert masked(config)["models"]["Vögel 2"]["top_k"] == 3
    assert changed_keys(replace(config, models={}), config) == ["models.Vögel 2"]


def test_what_still_reads_is_salvaged(path):
    path.write_text("node: {runtime_dir: /tmp/r, oops: 1}\ncontrol: {period_s: x}")
    assert changed_keys(Config(), salvage_config(path)) == ["node.runtime_dir"]
    path.write_text("\t[")
    assert salvage_config(path) == Config()


@given(key=st.sampled_from(list(KEYS)), value=st.text("[]{}:,&*!|>'\"#~-.@% \n\t\0aZ019é"))
def test_any_value_is_read_or_refused_cleanly(tmp_path_factory, key, value):
    path = tmp_path_factory.mktemp("config") / "config.yaml"
    path.write_text("{}:\n  {}: {}".format(*key.split("."), value))
    try:
        outcome = config_file.load_config(path, environ={})
    except ConfigError as error:
        outcome = str(error)
    assert isinstance(outcome, Config) or outcome.startswith(str(path))


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("pi.local:1", Address("pi.local", 1)),
        ("[fe80::1%eth0]:2", Address("fe80::1%eth0", 2)),
        (":3", Address("0.0.0.0", 3)),
        ("10.0.0.2", Address("10.0.0.2", 9)),
        ("fd00::2", Address("fd00::2", 9)),
    ],
)
def test_addresses(text, address):
    assert parse_address(text, default_port=9) == address


@pytest.mark.parametrize("text", ["pi", "pi:65536", "pi:x", "::1:80", "a b:1", "10.0.0.256:1"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(ConfigError, match="host:port"):
        parse_address(text)


def test_check_prints_the_effective_config_without_secrets(path, tmp_path):
    (tmp_path / "secret").write_text("hunter2" * 5)
    path.write_text(
        "pipeline: {model: secret}\ncluster: {key_file: secret}\n"
        "mqtt: {username: me, password_file: secret}\n"
        "source: {uri: 'rtsp://me:hun@ter2@camera/live?token=hunter2'}"
    )
    done = placerd("check", "-c", path, "--json")
    assert json.loads(done.stdout)["source"]["uri"] == "rtsp://***@camera/live?***"
    assert json.loads(done.stdout)["control"]["temperature_limit_c"] == 75
    assert "ter2" not in done.stdout + done.stderr


def test_check_exits_78_on_a_bad_config(path):
    path.write_text("control: {polcy: local}")
    done = placerd("check", "-c", path, "--json")
    assert (done.returncode, done.stdout) == (78, "")
    assert done.stderr == f"placerd: {path}:1: control.polcy: unknown key; did you mean policy?\n"
