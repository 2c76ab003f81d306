import json
import os
import sys

import pytest

from placerd.admin import doctor_decoding, doctor_host
from placerd.admin.doctor import examine, report_lines
from placerd.controllers.clocks.cpufreq import Limits
from placerd.controllers.clocks.limits import SavedLimits
from placerd.controllers.sensors import fans
from placerd.core.board import ClockRequest
from placerd.core.errors import PlacerdError
from placerd.daemon.config.config import (
    ClusterConfig,
    Config,
    HardwareConfig,
    MqttConfig,
    NodeConfig,
)
from tests.support.boards import fake_program, make_board, open_board, put, tick
from tests.support.cluster import Cluster
from tests.support.system import free_port, placerd


@pytest.fixture
def root(tmp_path):
    root = make_board("pi4b", tmp_path / "root")
    # With a process of its own, the board is not blamed for this machine's.
    put(root, "proc/1/comm", "systemd")
    return root


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(doctor_host, "_probe", lambda program: None)


def config_for(root, **sections):
    node = NodeConfig(runtime_dir=root.parent / "run")
    return Config(node=node, hardware=HardwareConfig(root=root, vcgencmd=None), **sections)


def problems(config):
    found = examine(config).problems
    assert all(problem.fix for problem in found)
    return {problem.code: str(problem) for problem in found}


def test_a_healthy_board_as_json(root, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("node: {runtime_dir: run}\nhardware: {vcgencmd: null}\n")
    done = placerd("doctor", "-c", config, "--root", root, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["temperature_c"]) == (0, 35.0)
    assert (report["throttled"], report["problems"]) == ([], [])
    assert report["decodes"] == {"pictures": True, "video": True}
    (domain,) = report["frequency_domains"]
    assert (domain["name"], domain["frequencies_mhz"]) == ("policy0", [*range(600, 1501, 100)])


@pytest.mark.usefixtures("quick")
def test_the_text_labels_an_estimate_and_gives_each_fix(tmp_path):
    root = make_board("pi3b-plus", tmp_path / "root")
    put(root, "sys/class/hwmon/hwmon1/in0_lcrit_alarm", 1)
    text = "\n".join(report_lines(examine(config_for(root))))
    for expected in ("W (estimated)", "now 1200 MHz", "Fix: Use a stronger", "temp_soft_limit=70"):
        assert expected in text


@pytest.mark.usefixtures("quick")
def test_no_write_permission(root, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert "sudo placerd install" in problems(config_for(root))["no_write_permission"]


@pytest.mark.usefixtures("quick")
def test_it_sees_through_a_live_daemons_cap(root):
    with open_board(root) as board:
        tick(board, 0, ClockRequest(clocks={"policy0": 700_000}, busy=True))
        report = examine(config_for(root))
    assert (report.daemon_running, report.problems) == (True, ())
    assert report.frequency_domains[0].frequencies_mhz[-1] == 1500


@pytest.mark.usefixtures("quick")
def test_limits_left_by_a_crash(root):
    SavedLimits(root, root.parent / "run").save({"policy0": Limits(600_000, 1_500_000)})
    assert "placerd restore" in problems(config_for(root))["limits_not_restored"]


def test_rivals_are_found_running_or_enabled_but_not_merely_mentioned(root):
    put(root, "proc/7/cmdline", "less\0/var/log/cpufreqd\0")
    put(root, "proc/8/cmdline", "/usr/bin/python3\0-Es\0/usr/sbin/tuned\0-l\0")
    put(root, "proc/9/comm", "auto-cpufreq")
    put(root, "etc/systemd/system/multi-user.target.wants/tlp.service", "")
    services = [problem.fix.split()[-1] for problem in doctor_host.rival_problems(root)]
    assert services == ["tuned", "tlp", "auto-cpufreq"]


def test_wifi_power_saving(root, tmp_path, monkeypatch):
    for interface in ("wlan0", "wlan1"):
        (root / "sys/class/net" / interface / "wireless").mkdir(parents=True)
    script = '[ "$2" = wlan1 ] && echo "Power save: on" || echo "Power save: off"'
    fake_program(tmp_path / "bin/iw", script)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    (problem,) = doctor_host.wifi_problems(root)
    assert "iw dev wlan1 set power_save off" in problem.fix


def test_a_32_bit_system():
    assert [p.code for p in doctor_host.word_size_problems(2**31 - 1)] == ["32_bit_os"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            "import resource, signal\n"
            "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
            "signal.raise_signal(signal.SIGILL)",
            "instruction that this CPU lacks",
        ),
        ("raise ImportError('no libstdc++')", "no libstdc++"),
    ],
)
def test_a_library_that_dies_on_import(tmp_path, monkeypatch, source, cause):
    (tmp_path / "onnxruntime.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (problem,) = doctor_host.library_problems("onnxruntime")
    assert cause in problem.message


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("key", [None, "short"])
def test_an_unreachable_broker_and_a_missing_key(root, tmp_path, key):
    (tmp_path / "key").write_text(key or "")
    config = config_for(
        root,
        mqtt=MqttConfig(host="127.0.0.1", port=free_port()),
        cluster=ClusterConfig(key_file=tmp_path / "key" if key else None),
    )
    assert set(problems(config)) == {"no_broker", "no_key"}


@pytest.mark.usefixtures("quick")
def test_a_key_that_differs_from_the_other_nodes(root, tmp_path):
    (tmp_path / "key").write_text("another key " * 4)
    with Cluster() as cluster:
        cluster.node("peer").wait_until(lambda status: status["broker_connected"])
        mqtt = MqttConfig(host=cluster.broker.host, port=cluster.broker.port)
        right, wrong = (
            problems(config_for(root, mqtt=mqtt, cluster=ClusterConfig(key_file=key_file)))
            for key_file in (cluster.key_file, tmp_path / "key")
        )
    assert (set(right), set(wrong)) == (set(), {"wrong_key"})


def test_a_decoder_that_crashes_is_a_problem_and_no_crash(tmp_path, monkeypatch):
    (tmp_path / "av.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    decodes, (problem,) = doctor_host.try_decoding()
    assert decodes == {"pictures": True, "video": False}
    assert "Decoding video does not work here: it crashes" in problem.message


@pytest.mark.parametrize(
    ("expected", "cause"),
    [(doctor_decoding.COLOURS[::-1], "gave the colours"), (((0, 0, 0),) * 4, "3 frames of 4")],
)
def test_video_must_decode_to_the_right_frames(monkeypatch, expected, cause):
    monkeypatch.setattr(doctor_decoding, "COLOURS", expected)
    with pytest.raises(PlacerdError, match=cause):
        doctor_decoding.decode_video()


@pytest.mark.usefixtures("quick")
def test_without_pyav_it_names_the_extra_and_finds_no_fault(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    report = examine(config_for(root))
    assert report.problems == ()
    assert "pictures; video needs the extra 'video'" in "\n".join(report_lines(report))


def test_doctor_waits_to_see_whether_a_driven_fan_starts(root, quick, monkeypatch):
    monkeypatch.setattr(fans, "STOPPED_AFTER_S", 0.5)
    for name, value in {"name": "pwmfan", "pwm1": 125, "fan1_input": 0}.items():
        put(root, f"sys/class/hwmon/hwmon9/{name}", value)
    report = examine(config_for(root))
    assert "fan1         stopped, driven at 49%" in report_lines(report)
    assert "fan_stopped" in {problem.code for problem in report.problems}
