"""placerd as users install it: in a fresh venv without torch, and run from another folder."""

import json
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from placerd.pipeline import Client
from tests.support import models
from tests.support.cluster import Cluster
from tests.support.system import PLACERD, require_program, unavailable

REPOSITORY = Path(__file__).parents[1]

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def git_checkout():
    require_program("git", package="git")
    if not (REPOSITORY / ".git").exists():
        unavailable("needs a git checkout")


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel(folder):
    """Built from a copy, so that nothing left by an earlier build can slip in."""
    for name in run("git", "ls-files", "-z", cwd=REPOSITORY).split("\0")[:-1]:
        if (REPOSITORY / name).is_file():
            (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / "source" / name)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source", cwd=folder)
    shutil.rmtree(folder / "source")
    [wheel] = folder.glob("placerd-*.whl")
    return wheel


def wheel_url(folder):
    return build_wheel(folder).as_uri()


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


def test_the_wheel_holds_every_file_of_every_package(tmp_path):
    """Packages and their data are listed by hand, and an editable install hides an omission."""
    tracked = run("git", "ls-files", "-z", cwd=REPOSITORY).split("\0")[:-1]
    packages = tuple(f"{path.parent.name}/" for path in REPOSITORY.glob("*/py.typed"))
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        shipped = {name for name in wheel.namelist() if name.startswith("placerd/")}
    assert shipped == {f"placerd/{name}" for name in tracked if name.startswith(packages)}


@pytest.mark.slow
@pytest.mark.parametrize("make_url", [wheel_url, git_url])
def test_an_install_runs_the_daemon_and_with_its_extra_the_demo(make_url, tmp_path, monkeypatch):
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


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.11", "3.13"])
def test_make_demo_works_in_a_fresh_clone(version, tmp_path):
    python = run(REPOSITORY / ".ci/python", version, cwd=tmp_path).strip()
    run("git", "clone", REPOSITORY, "clone", cwd=tmp_path)
    make = ("make", "--silent", "demo", f"PYTHON={python}", "ARGS=--seconds 5 --json")
    printed = run(*make, cwd=tmp_path / "clone")
    summary = json.loads(printed[printed.index("{") :])
    assert (summary["lost"], summary["wrong"]) == (0, 0)
    assert summary["frames"] > 0
    assert (tmp_path / f"clone/.venv/lib/python{version}").is_dir()


def test_the_constraints_pin_all_that_install_sh_asks_for():
    pyproject = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    wanted = pyproject["build-system"]["requires"] + pyproject["project"]["dependencies"]
    extras = (REPOSITORY / "install.sh").read_text().partition("/source[")[2].partition("]")[0]
    for extra in [*extras.split(","), "openvino"]:
        wanted += pyproject["project"]["optional-dependencies"][extra]
    lines = (REPOSITORY / "constraints.txt").read_text().splitlines()
    pinned = dict(line.split("==") for line in lines if not line.startswith("#"))
    for requirement in map(Requirement, wanted):
        version = pinned.get(canonicalize_name(requirement.name))
        assert version, f"{requirement} is not pinned: run `make constraints`"
        assert version in requirement.specifier
