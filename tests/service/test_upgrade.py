"""Upgrades from release 0.1.0 under a real systemd: `make test-upgrade`.

The tests run in order on one install, first the upgrades that fail and then one that succeeds.
"""

import subprocess

import pytest

from tests.service.debian import REPOSITORY, write_wheel
from tests.service.pi import AS_FOUND_KHZ, blank_pi, copy_source, limits_khz, status, unit
from tests.support.models import tiny_cnn
from tests.support.system import unavailable
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

RELEASE, RELEASE_COMMIT = "0.1.0", "606ed9d"
CONFIG = "/etc/placerd/config.yaml"
UNIT = "/etc/systemd/system/placerd.service"
WEIGHTS = "/var/lib/placerd/dqn.safetensors"
USERS_FILES = f"/etc/placerd /usr/local/share/placerd {WEIGHTS}"
SERVICE_FILES = "/etc/systemd/system /etc/sysusers.d /usr/local/bin /opt/placerd/venv"
WORKER = "pipeline/worker/worker.py"

LEARN = f"""
import pathlib, sys, numpy
from placerd.agents.checkpoint import Checkpoint, write_checkpoint
weights = Checkpoint.untrained(numpy.random.default_rng(int(sys.argv[1])))
write_checkpoint(weights, pathlib.Path("{WEIGHTS}"))
"""
INFER = """
import numpy
from placerd.pipeline import Client
with Client("/run/placerd/placerd.sock") as client:
    [output] = client.infer({"input": numpy.ones((1, 3, 32, 32), "float32")}).values()
print(output.round(3))
"""
# A second copy of the new version, in seconds: it borrows the libraries of the installed one.
MAKE_TRIAL_VENV = """
python3 -m venv /srv/trial
echo "$(readlink /opt/placerd/venv)"/lib/*/site-packages >"$(echo /srv/trial/lib/*/site*)/old.pth"
cp -r /home/pi/placerd /srv/source
/srv/trial/bin/pip install --quiet /srv/source
cp -a /srv/trial /srv/trial-as-built
"""


@pytest.fixture(scope="module")
def pi(tmp_path_factory):
    """Release 0.1.0, put there by its own installer, with a changed config and learned weights."""
    archive = subprocess.run(
        ["git", "archive", "--prefix=release/", RELEASE_COMMIT], cwd=REPOSITORY, capture_output=True
    )
    if archive.returncode:
        unavailable(f"needs a git checkout that holds commit {RELEASE_COMMIT}")
    with blank_pi(tmp_path_factory.mktemp("upgrade"), "pi1") as pi:
        pi.path("/tmp/release.tar").write_bytes(archive.stdout)
        pi.path("/srv/learn.py").write_text(LEARN)
        pi.path("/srv/infer.py").write_text(INFER)
        tiny_cnn(pi.path("/home/pi/net.onnx"))
        pi.run("tar xf /tmp/release.tar; sudo release/install.sh --lean --model net.onnx", "pi")
        learn(pi, seed=1)
        pi.run(f"sed -i 's/learn: false/learn: true/; s/limit_c: 75/limit_c: 68/' {CONFIG}")
        pi.run("systemctl restart placerd")

        copy_source(pi, "/home/pi/placerd")
        pi.run("echo '# The new unit.' >>placerd/systemd/placerd.service", "pi")
        pi.run(MAKE_TRIAL_VENV)
        yield pi


@pytest.fixture(scope="module")
def answer(pi):
    """The model's output under the release."""
    return infer(pi)


@pytest.fixture
def ends_as_it_began(pi, answer):
    before = fingerprint(pi, USERS_FILES, SERVICE_FILES), status(pi)["software"]
    yield
    assert (fingerprint(pi, USERS_FILES, SERVICE_FILES), status(pi)["software"]) == before
    assert not pi.path("/opt/placerd/pending").exists()
    assert_works(pi, answer)


@pytest.fixture
def trial(pi):
    """The folder of the package in /srv/trial, for a test to break."""
    pi.run("rm -r /srv/trial; cp -a /srv/trial-as-built /srv/trial")
    return next(pi.path("/srv/trial/lib").glob("*/site-packages/placerd"))


def learn(pi, *, seed):
    pi.run(f"/opt/placerd/venv/bin/python /srv/learn.py {seed}", "placerd")


def infer(pi):
    return pi.run("/opt/placerd/venv/bin/python /srv/infer.py")


def fingerprint(pi, *paths):
    """Each file's name, owner, mode and content, or its target if it is a link."""
    find = f"find {' '.join(paths)} ! -name '*.undone-*'"
    listing = pi.run(f"{find} ! -type d -printf '%p %u %m %l\\n' -type f -exec sha256sum {{}} +")
    return sorted(listing.splitlines())


def assert_works(pi, answer):
    assert infer(pi) == answer
    assert status(pi)["temperature_limit_c"] == 68
    assert "bad_checkpoint" not in [problem["code"] for problem in status(pi)["problems"]]


def venvs(pi):
    return sorted(venv.name for venv in pi.path("/opt/placerd").glob("venv-*"))


def put_first(module, code):
    module.write_text(f"{code}\n{module.read_text()}")


def upgrade_in_background(pi, command):
    """Its process group's id in the container, once the new version has started."""
    # Tests that run in the background inherit ignored signals, and would pass that on.
    start = "env --default-signal setsid --fork"
    pi.run(f"{start} sh -c 'echo $$ >/tmp/pid; {command}' >/tmp/said 2>&1")
    said = pi.path("/tmp/said")
    wait_for(lambda: "Waiting" in said.read_text(), timeout_s=900, what=command)
    return int(pi.path("/tmp/pid").read_text())


def wait_until_gone(pi, processes):
    wait_for(lambda: pi.attempt(f"pgrep {processes}").returncode, timeout_s=180, what=processes)


@pytest.mark.usefixtures("ends_as_it_began")
class TestStayingOnTheRelease:
    def test_a_rollback_with_nothing_to_go_back_to(self, pi):
        main_pid = unit(pi, "MainPID")
        refused = pi.attempt("sudo placerd/install.sh --rollback", "pi")
        assert (refused.returncode, unit(pi, "MainPID")) == (1, main_pid)
        assert "no previous version" in refused.stdout

    def test_a_worker_that_dies_also_undoes_the_options(self, pi):
        before = venvs(pi)
        copy_source(pi, "/home/pi/broken")
        put_first(pi.path(f"/home/pi/broken/{WORKER}"), "raise SystemExit(1)")
        tiny_cnn(pi.path("/srv/net.onnx"), seed=1)
        pi.run("openssl rand -hex 32 >/srv/key")
        options = "--lean --model /srv/net.onnx --key-file /srv/key --node-id porch --camera"

        failed = pi.attempt(f"sudo broken/install.sh {options}", "pi")

        assert (failed.returncode, venvs(pi)) == (1, before)
        assert "its worker keeps dying" in failed.stdout
        assert f"went back to version {RELEASE}" in failed.stdout

    def test_a_daemon_that_rewrites_the_weights_and_then_fails_to_start(self, pi, trial):
        put_first(trial / "daemon/service.py", f"open('{WEIGHTS}', 'w').write('new'); 1 / 0")
        failed = pi.attempt("/srv/trial/bin/placerd install")
        assert failed.returncode == 1
        assert "ZeroDivisionError" in failed.stdout
        assert pi.run(f"cat {WEIGHTS}.undone-*") == "new"

    def test_a_version_that_decodes_no_video_never_gets_to_run(self, pi, trial):
        main_pid = unit(pi, "MainPID")
        (trial.parent / "av.py").write_text("import os; os.abort()")
        failed = pi.attempt("/srv/trial/bin/placerd install")
        assert (failed.returncode, unit(pi, "MainPID")) == (1, main_pid)
        assert "Decoding video does not work" in failed.stdout

    @pytest.mark.usefixtures("trial")
    @pytest.mark.parametrize("signal", ["INT", "TERM", "KILL"])
    def test_an_installer_that_is_ended_half_way(self, pi, signal):
        group = upgrade_in_background(pi, "exec /srv/trial/bin/placerd install")
        pi.run(f"kill -{signal} -- -{group}")
        wait_until_gone(pi, f"--pgroup {group}")
        wait_for(lambda: unit(pi, "ActiveState", "placerd-undo") != "active", timeout_s=180)

    @pytest.mark.usefixtures("trial")
    def test_a_power_cut_half_way(self, pi):
        """The container cannot reboot, so all is killed, and the boot's target started again."""
        group = upgrade_in_background(pi, "exec /srv/trial/bin/placerd install")
        pi.run(f"kill -STOP -- -{group}; systemctl stop placerd-undo placerd; kill -9 -- -{group}")
        assert pi.run("readlink /usr/local/bin/placerd") == "/srv/trial/bin/placerd"
        pi.run("systemctl start multi-user.target")
        wait_for(lambda: unit(pi, "ActiveState", "placerd-undo") != "active", timeout_s=180)


def test_an_upgrade_outlasts_its_terminal_and_ignores_untested_releases(pi, answer):
    before, [old_venv] = fingerprint(pi, USERS_FILES), venvs(pi)
    for library in ("av", "setuptools"):
        write_wheel(pi.path("/srv"), library, "999", "raise ImportError('the next release')")

    command = 'exec env PIP_FIND_LINKS="/wheels /srv" /home/pi/placerd/install.sh --lean'
    group = upgrade_in_background(pi, command)
    assert "another install.sh is running" in pi.attempt("/home/pi/placerd/install.sh").stdout
    pi.run(f"kill -HUP -- -{group}")
    wait_until_gone(pi, f"--pgroup {group}")

    assert "placerd is running" in pi.path("/tmp/said").read_text()
    assert status(pi)["software"] != RELEASE
    assert "# The new unit." in pi.path(UNIT).read_text()
    assert fingerprint(pi, USERS_FILES) == before
    assert len(set(venvs(pi)) - {old_venv}) == len(venvs(pi)) - 1 == 1
    assert_works(pi, answer)


@pytest.mark.usefixtures("ends_as_it_began")
def test_a_rollback_to_a_version_that_no_longer_starts_is_undone(pi):
    old_venv = pi.run("readlink /opt/placerd/previous/opt/placerd/venv")
    module = next(pi.path(old_venv).glob("lib/*/site-packages/placerd/daemon/service.py"))
    source = module.read_text()
    put_first(module, "1 / 0")
    failed = pi.attempt("sudo placerd/install.sh --rollback", "pi")
    module.write_text(source)
    assert failed.returncode == 1
    assert "ZeroDivisionError" in failed.stdout


def test_a_rollback_needs_nothing_of_the_new_version_and_loses_nothing(pi, answer):
    # Changing an option is no upgrade, and must not take the place of the way back.
    pi.run("placerd install --node-id porch")
    kept = fingerprint(pi, WEIGHTS, "/etc/placerd/cluster.key")
    learn(pi, seed=2)  # With more features than the release can read.
    new_weights = pi.path(WEIGHTS).read_bytes()
    pi.run(f"echo 'frigate: {{listen: null}}' >>{CONFIG}")
    new_config = pi.path(CONFIG).read_text()
    pi.run("rm -r /opt/placerd/venv/lib/*/site-packages/placerd")

    said = pi.run("sudo placerd/install.sh --rollback", "pi")

    assert (status(pi)["software"], status(pi)["node"], len(venvs(pi))) == (RELEASE, "pi1", 1)
    pi.run(f"cmp {UNIT} /home/pi/release/systemd/placerd.service")
    assert fingerprint(pi, WEIGHTS, "/etc/placerd/cluster.key") == kept
    aside = max(pi.path("/etc/placerd").glob("config.yaml.undone-*"))
    assert aside.read_text() == new_config
    assert aside.name in said
    aside = max(pi.path(WEIGHTS).parent.glob("dqn.safetensors.undone-*"))
    assert aside.read_bytes() == new_weights
    assert aside.name in said
    assert_works(pi, answer)
    assert "no previous version" in pi.attempt("sudo placerd/install.sh --rollback", "pi").stdout


def test_the_release_then_uninstalls_without_a_trace_of_the_upgrade(pi):
    pi.run("placerd uninstall")
    assert pi.run("find /opt /usr/local/bin /etc/systemd -name 'placerd*'") == ""
    assert limits_khz(pi) == AS_FOUND_KHZ
