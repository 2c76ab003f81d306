"""The service under a real systemd: `make test-service`. The tests run in order, on one install."""

import json
import re
import subprocess

import pytest

from tests.service.debian import REPOSITORY, write_wheel
from tests.service.pi import AS_FOUND_KHZ, POLICY, blank_pi, copy_source, limits_khz, status, unit
from tests.support.models import tiny_cnn
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CONFIG = "/etc/placerd/config.yaml"
DROP_INS = "/etc/systemd/system/placerd.service.d"
PINNED_KHZ = 900_000
ILLEGAL_INSTRUCTION = "import signal; signal.raise_signal(signal.SIGILL)"

# Streams until its stdin closes, and prints how many frames went in and came out right.
CLIENT = """
import select, sys
import numpy as np
from placerd.pipeline import Client

frame, sent = {"input": np.ones((1, 3, 32, 32), np.float32)}, 0

def frames():
    global sent
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        sent += 1
        yield frame

with Client("/run/placerd/placerd.sock") as client:
    [first] = client.infer(frame).values()
    print("streaming", flush=True)
    right = sum(np.allclose(*out.values(), first, atol=1e-4) for out in client.stream(frames()))
print(sent, right)
"""

FRIGATE = """
import zmq

detector = zmq.Context().socket(zmq.REQ)
detector.rcvtimeo, detector.linger = 30_000, 0
detector.connect("tcp://127.0.0.1:5555")
detector.send_json({"model_request": True, "model_name": "any"})
print(detector.recv_string())
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    with blank_pi(tmp_path_factory.mktemp("service"), "pi1") as pi:
        copy_source(pi, "/home/pi/placerd")
        tiny_cnn(pi.path("/home/pi/net.onnx"))
        pi.run("umask 077; sudo placerd/install.sh --lean --model net.onnx --camera", "pi")
        pi.run(f"systemctl is-active placerd; cp {CONFIG} /root/config.yaml")
        yield pi


@pytest.fixture
def pi(installed):
    """Running, with the clock pinned away from where it was found."""
    installed.run("systemctl start placerd")
    pin(installed)
    yield installed
    installed.attempt(f"cp config.yaml {CONFIG}; rm -f {DROP_INS}/test.conf")
    installed.run("systemctl daemon-reload")


def pin(pi):
    wait_for(lambda: status(pi)["plan"], what="a plan")
    pi.run(f"placerd ctl pin frequency_mhz={PINNED_KHZ // 1000}")
    wait_for(lambda: limits_khz(pi)[1] == PINNED_KHZ, what="the pinned clock")


def edit_config(pi, old, new):
    text = pi.path(CONFIG).read_text()
    assert old in text
    pi.path(CONFIG).write_text(text.replace(old, new))


def override_unit(pi, settings):
    pi.path(f"{DROP_INS}/test.conf").write_text(f"[Service]\n{settings}\n")
    pi.run("systemctl daemon-reload")


def restart(pi):
    pi.run("systemctl restart placerd")
    pin(pi)


def offer_torch_for_another_cpu(folder):
    """A wheel that dies on import, in each version that install.sh may ask for."""
    for version in re.findall(r"'torch==(.+?)'", (REPOSITORY / "install.sh").read_text()):
        write_wheel(folder, "torch", version, ILLEGAL_INSTRUCTION)


def test_it_runs_without_root_and_reports_to_systemd(pi):
    process = pi.run(f"cat /proc/{unit(pi, 'MainPID')}/status")
    assert f"Uid:\t{pi.run('id -u placerd')}\t" in process
    assert "CapEff:\t0000000000000000" in process
    assert "35" in wait_for(lambda: unit(pi, "StatusText"))
    assert pi.run("systemctl is-enabled placerd; curl -fsS localhost:10847/healthz").endswith("ok")
    assert pi.run(f"find {POLICY} -user placerd -printf '%f\\n' | sort").split() == [
        "scaling_max_freq",
        "scaling_min_freq",
    ]
    assert "char-video4linux" in unit(pi, "DeviceAllow")


def test_openvino_is_installed_and_races_inside_the_sandbox(pi):
    race = wait_for(lambda: status(pi)["models"]["default"]["engine"]["race"], what="the race")
    assert {entry["agrees"] for entry in race if entry["engine"] == "openvino"} == {True}


def test_it_leaves_neither_roots_files_in_the_clone_nor_an_engines_telemetry(pi):
    assert pi.run("find /home/pi/placerd -user root") == ""
    assert pi.run("find /root /var/lib/placerd -name Microsoft -o -name intel") == ""


def test_the_log_carries_priorities(pi):
    assert "is running as a head" in pi.journal("--priority info")
    assert "is running as a head" not in pi.journal("--priority warning")
    assert "Traceback" not in pi.journal()


def test_the_installed_unit_verifies_and_is_hardened(pi):
    assert pi.run("systemd-analyze verify placerd.service") == ""
    pi.run("systemd-analyze security --threshold=30 placerd.service")


def test_the_group_may_use_the_sockets_but_not_the_key_or_the_clocks(pi):
    refused = pi.attempt("placerd status", "pi")
    assert refused.returncode == 1
    assert "group" in refused.stdout
    pi.run("usermod -aG placerd pi")
    assert "pi1" in pi.run("placerd status", "pi")
    for forbidden in ("cat /etc/placerd/cluster.key", f"echo 600000 >{POLICY}/scaling_max_freq"):
        assert "Permission denied" in pi.attempt(forbidden, "pi").stdout


def test_a_reload_applies_the_config_and_loses_no_frame(pi):
    pi.path("/tmp/client.py").write_text(CLIENT)
    main_pid = unit(pi, "MainPID")
    command = pi.command("/opt/placerd/venv/bin/python /tmp/client.py")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"streaming\n"
        for old, new in (("75", "70"), ("70", "65")):
            edit_config(pi, f"temperature_limit_c: {old}", f"temperature_limit_c: {new}")
            pi.run("systemctl reload placerd")
            wait_for(lambda new=new: status(pi)["temperature_limit_c"] == int(new))
        sent, right = map(int, client.communicate()[0].split())
    assert right == sent > 0
    assert unit(pi, "MainPID") == main_pid


def test_the_servers_run_inside_the_sandbox_as_the_manual_sets_them_up(pi):
    manual = (REPOSITORY / "docs/serving.md").read_text()
    pi.run(re.search(r"^openssl rand .*", manual, re.MULTILINE)[0])
    for section, keys in (("http", "token_file: http.token"), ("frigate", "open: true")):
        port = 10849 if section == "http" else 5555
        mended = f'{section}: {{listen: "0.0.0.0:{port}", {keys}}}\n'
        text = re.sub(rf"(?m)^{section}:.*\n( .*\n)*", mended, pi.path(CONFIG).read_text())
        pi.path(CONFIG).write_text(text)
    restart(pi)
    bearer = '-H "Authorization: Bearer $(cat /etc/placerd/http.token)"'
    ask = f"curl -fsS --retry 30 --retry-all-errors --retry-delay 1 {bearer} localhost:10849"
    assert "TYPE_FP32" in pi.run(f"{ask}/v2/models/default/config")
    assert '"pi1"' in pi.run(f"{ask}/page/state")
    assert "<title>" in pi.run(f"{ask}/")
    pi.path("/tmp/frigate.py").write_text(FRIGATE)
    assert '"model_loaded":true' in pi.run("/opt/placerd/venv/bin/python /tmp/frigate.py")


def test_a_reload_names_the_keys_that_need_a_restart(pi):
    edit_config(pi, "threads: auto", "threads: 1")
    pi.run("systemctl reload placerd")
    wait_for(lambda: "pipeline.threads" in pi.journal("--priority warning"))


def test_a_bad_config_fails_the_reload_and_is_not_restarted_in_a_loop(pi):
    main_pid = unit(pi, "MainPID")
    edit_config(pi, "  policy:", "\tpolicy:")
    assert pi.attempt("systemctl reload placerd").returncode != 0
    assert (unit(pi, "MainPID"), status(pi)["policy"]) == (main_pid, "dqn")
    wait_for(lambda: re.search(r"config.yaml:\d+: .* tab", pi.journal()))

    assert pi.attempt("systemctl restart placerd").returncode != 0
    assert (unit(pi, "ExecMainStatus"), unit(pi, "SubState")) == ("78", "failed")
    assert limits_khz(pi) == AS_FOUND_KHZ


def test_stop_leaves_the_clocks_as_found(pi):
    pi.run("systemctl stop placerd")
    assert (unit(pi, "Result"), limits_khz(pi)) == ("success", AS_FOUND_KHZ)
    assert pi.attempt("pgrep -u placerd").stdout == ""


def test_after_sigkill_the_clocks_are_as_found_even_with_a_broken_config(pi):
    override_unit(pi, "RestartSec=1h")
    edit_config(pi, "  policy:", "\tpolicy:")
    pi.run(f"kill -KILL {unit(pi, 'MainPID')}")
    wait_for(lambda: unit(pi, "SubState") == "auto-restart")
    assert (unit(pi, "Result"), limits_khz(pi)) == ("signal", AS_FOUND_KHZ)
    pi.run("systemctl stop placerd")


def test_after_sigkill_it_comes_back_by_itself(pi):
    killed = unit(pi, "MainPID")
    pi.run(f"kill -KILL {killed}")
    wait_for(lambda: unit(pi, "MainPID") not in ("0", killed) and unit(pi, "SubState") == "running")
    pin(pi)
    pi.run("systemctl stop placerd")
    assert limits_khz(pi) == AS_FOUND_KHZ


def test_the_watchdog_is_fed_until_the_daemon_freezes(pi):
    override_unit(pi, "WatchdogSec=6\nRestartSec=1h")
    restart(pi)
    feeds = set()
    wait_for(lambda: feeds.add(unit(pi, "WatchdogTimestampMonotonic")) or len(feeds) > 2)
    assert limits_khz(pi)[1] == PINNED_KHZ
    pi.run(f"kill -STOP {unit(pi, 'MainPID')}")
    wait_for(lambda: unit(pi, "SubState") == "auto-restart")
    assert (unit(pi, "Result"), limits_khz(pi)) == ("watchdog", AS_FOUND_KHZ)
    pi.run("systemctl stop placerd")


def test_the_key_can_be_a_systemd_credential(pi):
    pi.run("install -m 600 /etc/placerd/cluster.key /root/key")
    edit_config(pi, 'key_file: "cluster.key"', "key_file: null")
    edit_config(pi, "commands: open", "commands: signed")
    assert pi.attempt("systemctl restart placerd").returncode != 0
    override_unit(pi, "LoadCredential=cluster.key:/root/key")
    pi.run("systemctl start placerd; systemctl stop placerd")


def test_no_start_leaves_the_running_daemon_alone(pi):
    main_pid = unit(pi, "MainPID")
    pi.run("placerd install --no-start --node-id porch")
    assert (unit(pi, "MainPID"), status(pi)["node"]) == (main_pid, "pi1")
    assert json.loads(pi.run("placerd check --json"))["node"]["id"] == "porch"


def test_a_failed_upgrade_leaves_the_service_as_it_was(pi):
    before = pi.run("ls /opt/placerd; readlink /usr/local/bin/placerd"), unit(pi, "MainPID")
    failed = pi.attempt("sudo env PIP_FIND_LINKS=/nowhere placerd/install.sh --lean", "pi")
    assert failed.returncode != 0
    # pip says the second when a constraint names what it cannot find.
    assert re.search("No matching distribution|ResolutionImpossible", failed.stdout)
    assert before == (
        pi.run("ls /opt/placerd; readlink /usr/local/bin/placerd"),
        unit(pi, "MainPID"),
    )


def test_an_upgrade_keeps_the_config_the_key_and_what_was_learned(pi):
    edit_config(pi, "temperature_limit_c: 75", "temperature_limit_c: 68")
    fingerprint = (
        "find /etc/placerd /var/lib/placerd -type f ! -path '*/engines/*' -exec sha256sum {} +"
    )
    old_venv = pi.run("readlink /opt/placerd/venv")
    kept = set(pi.run(fingerprint).splitlines())
    assert any("/var/lib/placerd" in line for line in kept)

    pi.run("""sed -i 's/^version = .*/version = "99.0"/' placerd/pyproject.toml""", "pi")
    offer_torch_for_another_cpu(pi.path("/srv"))
    pi.run("sed -i 's/^openvino==.*/openvino==9999/' placerd/constraints.txt", "pi")
    write_wheel(pi.path("/srv"), "openvino", "9999", ILLEGAL_INSTRUCTION)
    said = pi.run("sudo env PIP_FIND_LINKS='/wheels /srv' placerd/install.sh", "pi")
    assert "Illegal instruction" in said
    assert "found no torch" in said
    assert pi.run("find /opt/placerd -maxdepth 5 -name 'torch*'") == ""
    assert "found no OpenVINO" in said
    assert pi.run("find /opt/placerd/venv/ -maxdepth 4 -name 'openvino*'") == ""
    assert (status(pi)["software"], status(pi)["temperature_limit_c"]) == ("99.0", 68)
    assert kept <= set(pi.run(fingerprint).splitlines())
    venvs = {old_venv, pi.run("readlink /opt/placerd/venv")}
    assert set(pi.run("ls -d /opt/placerd/venv-*").split()) == venvs
    pin(pi)
    pi.run("systemctl stop placerd")
    assert limits_khz(pi) == AS_FOUND_KHZ


def test_uninstall_removes_the_service_and_restores_the_clocks(pi):
    pi.run("sudo placerd uninstall", "pi")
    assert (unit(pi, "LoadState"), limits_khz(pi)) == ("not-found", AS_FOUND_KHZ)
    assert pi.run(f"find {POLICY} -user placerd; ! pgrep -u placerd") == ""
    assert pi.run("find /opt /usr/local/bin /etc/systemd /etc/sysusers.d -name 'placerd*'") == ""
    assert pi.path("/etc/placerd/cluster.key").exists()
