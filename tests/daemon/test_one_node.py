import signal

import psutil
import pytest

from placerd.pipeline import Client, FrameError
from tests.support.boards import limits_khz, set_temperature
from tests.support.broker import Listener
from tests.support.cluster import problem_codes
from tests.support.load import Load
from tests.support.models import assert_same_outputs, random_frame, whole_model
from tests.support.system import placerd
from tests.support.waiting import wait_for

AS_FOUND = {"policy0": (600_000, 1_500_000)}
NO_BROKER = {"host": None}


def test_a_bare_vm_without_a_broker_says_so_once_and_runs_the_model(cluster, model):
    node = cluster.node("a", board=None, pipeline={"model": model}, mqtt=NO_BROKER)
    status = node.wait_until(lambda status: status["plan"])
    with Client(node.socket) as client:
        assert_same_outputs(client.infer(random_frame()), whole_model(model)(random_frame()))
    assert (status["temperature_c"], status["frequency_domains"]) == (None, [])
    assert len(status["problems"]) == 2
    assert [node.log.count(problem["message"]) for problem in status["problems"]] == [1, 1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_stopping_restores_the_clocks_and_leaves_nothing_behind(cluster, model, number):
    with Listener(cluster.broker) as mqtt:
        node = cluster.node("a", pipeline={"model": model})
        worker_pid = node.wait_until(lambda status: status["plan"])["worker_pid"]
        node.command("pin", frequency_mhz=900)
        wait_for(lambda: limits_khz(node.root) != AS_FOUND)

        assert node.stop(number) == 0
        wait_for(lambda: mqtt.payloads("placerd/default/a/availability")[-1] == b"offline")
    assert limits_khz(node.root) == AS_FOUND
    assert not psutil.pid_exists(worker_pid)
    assert not list(node.control_socket.parent.glob("*.sock"))
    assert "Traceback" not in node.log


def test_the_guard_overrules_a_pin_and_a_pause(cluster):
    node = cluster.node("a", mqtt=NO_BROKER)
    assert node.wait_until()["role"] == "governor"
    node.command("pin", frequency_mhz=1500)
    node.command("pause")
    set_temperature(node.root, 79)
    wait_for(lambda: limits_khz(node.root)["policy0"][1] == 600_000)
    node.command("resume")
    node.wait_until(lambda status: status["guard"] == "heat")
    assert limits_khz(node.root)["policy0"][1] == 600_000


def test_the_guard_does_not_wait_for_a_long_period(cluster):
    node = cluster.node("a", control={"period_s": 10}, mqtt=NO_BROKER)
    node.wait_until()
    # Five ticks on a 10 s grid would take at least 40 s.
    energies_j = set()

    def has_ticked_five_times():
        energies_j.update(j for key, j in node.metrics().items() if "joules" in key[0])
        return len(energies_j) > 5

    wait_for(has_ticked_five_times, timeout_s=30)


def test_frames_wait_while_a_lone_head_cools_down(cluster, model):
    node = cluster.node("a", control={"period_s": 10}, pipeline={"model": model}, mqtt=NO_BROKER)
    node.wait_until(lambda status: status["plan"])
    with Load(node.socket, model, frames_per_s=50) as load:
        set_temperature(node.root, 85)
        node.wait_until(lambda status: "no_route" in problem_codes(status))
        node.wait_until(lambda status: status["frames"]["fps"] == 0)
        set_temperature(node.root, 60)
        load.wait_for_more()


def test_a_dry_run_plans_and_writes_no_clock(cluster, model):
    head = cluster.node("a", pipeline={"model": model}, arguments=["--dry-run"])
    peer = cluster.node("b")
    head.wait_for_peers("b")
    head.command("pin", split=2, frequency_mhz=900)
    head.wait_until(lambda status: status["plan"]["clocks_mhz"].get("b") == {"policy0": 900})
    with Load(head.socket, model, frames_per_s=200):
        peer.wait_until(lambda status: status["frames"]["computed_here"] > 100)
    assert limits_khz(head.root) == limits_khz(peer.root) == AS_FOUND


def test_a_broken_model_is_reported_while_the_board_stays_guarded(cluster):
    broken = cluster.folder / "broken.onnx"
    broken.write_text("not a model")
    node = cluster.node("a", pipeline={"model": broken})
    node.wait_until(lambda status: "model" in problem_codes(status))
    with Client(node.socket) as client, pytest.raises(FrameError, match=r"broken\.onnx"):
        client.infer(random_frame())
    set_temperature(node.root, 79)
    node.wait_until(lambda status: status["guard"] == "heat")


def test_reload_applies_a_good_config_and_survives_a_bad_one(cluster, model):
    node = cluster.node("a", pipeline={"model": model})
    node.wait_until(lambda status: status["plan"])
    with Load(node.socket, model, frames_per_s=100) as load:
        node.configure(control={"policy": "planner", "period_s": 0.5}, pipeline={"threads": 2})
        assert node.command("reload") == {
            "applied": ["control.period_s", "control.policy"],
            "needs_restart": ["pipeline.threads"],
        }
        assert node.status()["policy"] == "planner"

        node.configure(control={"objective": "speed"})
        failed = placerd("ctl", "-c", node.config_path, "reload")
        assert failed.returncode == 1
        assert "control.objective" in failed.stderr

        node.configure(control={"objective": "latency"})
        node.process.send_signal(signal.SIGHUP)
        node.wait_until(lambda status: status["objective"] == "latency")
        load.wait_for_more()


def test_the_dqn_lowers_the_clock_to_save_energy_under_a_light_load(cluster, model):
    node = cluster.node("a", control={"objective": "energy"}, pipeline={"model": model})
    node.wait_until(lambda status: status["plan"])
    with Load(node.socket, model, frames_per_s=20) as load:
        load.wait_for_more()
        wait_for(lambda: limits_khz(node.root)["policy0"][1] < 1_500_000)
    status = node.status()
    assert (status["policy"], status["guard"], status["overrides"]) == ("dqn", None, {})


def test_set_changes_the_goal_and_a_missed_target_is_said(cluster, model):
    node = cluster.node("a", pipeline={"model": model})
    node.wait_until(lambda status: status["plan"])
    node.command(
        "set", objective="energy", max_latency_ms=0.001, policy="local", temperature_limit_c=70
    )
    with Load(node.socket, model, frames_per_s=50):
        status = node.wait_until(lambda status: status["target_met"] is False)
    assert "target_missed" in problem_codes(status)
    assert (status["policy"], status["objective"]) == ("local", "energy")
    node.wait_until(lambda status: status["temperature_limit_c"] == 70)


def test_a_bad_config_exits_78_and_a_missing_daemon_1(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(f"node: {{runtime_dir: {tmp_path}}}\ncontrol: {{polcy: dqn}}\n")
    run, status = placerd("run", "-c", config), placerd("status", "-c", config)
    assert (run.returncode, status.returncode) == (78, 1)
    assert "did you mean" in run.stderr
    assert "not running" in status.stderr
