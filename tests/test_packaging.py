"""placerd as users install it: in a fresh venv without torch, and run from another folder."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from placerd.pipeline import Client
from tests.support import models
from tests.support.cluster import Cluster
from tests.support.system import PLACERD, require_program, unavailable

REPOSITORY = Path(__file__).parents[1]

pytestmark = pytest.mark.timeout(900)


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_url(folder):
    """Built from a copy, so that nothing left by an earlier build can slip in."""
    for name in run("git", "ls-files", "-z", cwd=REPOSITORY).split("\0")[:-1]:
        if (REPOSITORY / name).is_file():
            (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / "source" / name)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source", cwd=folder)
    shutil.rmtree(folder / "source")
    [wheel] = folder.glob("placerd-*.whl")
    return wheel.as_uri()


def git_url(_folder):
    # The pip that comes with Python 3.11 refuses such a URL without a host.
    return REPOSITORY.as_uri().replace("file://", "git+file://localhost")


def check_that_the_daemon_runs_a_model(scripts, model):
    frame = models.random_frame()
    # The prefix swaps the tests' own `python -m placerd.cli` for the installed command.
    installed = ("sh", "-c", f'shift {len(PLACERD)}; exec "$0" "$@"', scripts / "placerd")
    with Cluster() as cluster:
        head = cluster.node("head", pipeline={"model": model}, prefix=installed)
        head.wait_for_peers()
        with Client(head.socket) as client:
            models.assert_same_outputs(client.infer(frame), models.whole_model(model)(frame))
        assert head.status()["policy"] == "dqn"
        assert head.stop() == 0


@pytest.mark.parametrize("make_url", [wheel_url, pytest.param(git_url, marks=pytest.mark.slow)])
def test_an_install_runs_the_daemon_and_with_its_extra_the_demo(make_url, tmp_path, monkeypatch):
    require_program("git", package="git")
    if not (REPOSITORY / ".git").exists():
        unavailable("needs a git checkout")
    monkeypatch.chdir(tmp_path)
    url, scripts, model = make_url(tmp_path), tmp_path / "venv/bin", tmp_path / "tiny.onnx"
    models.tiny_cnn(model)
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)

    run(scripts / "pip", "install", "--no-compile", f"placerd @ {url}", cwd=tmp_path)
    check_that_the_daemon_runs_a_model(scripts, model)
    refusal = subprocess.run([scripts / "placerd", "demo"], capture_output=True, text=True)
    assert "the extra 'demo'" in refusal.stderr

    run(scripts / "pip", "install", "--no-compile", f"placerd[demo] @ {url}", cwd=tmp_path)
    assert "torch" not in run(scripts / "pip", "list", cwd=tmp_path)
    summary = json.loads(run(scripts / "placerd", "demo", "--seconds", 3, "--json", cwd=tmp_path))
    assert (summary["policy"], summary["lost"], summary["wrong"]) == ("dqn", 0, 0)
    assert summary["frames"] > 0
