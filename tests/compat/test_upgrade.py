"""The present code takes over a board on which the release really ran."""

import shutil
import signal

import pytest

from placerd.pipeline import Client
from tests.compat.samples import FIXTURES, losses, outline
from tests.support.boards import limits_khz, make_board
from tests.support.cluster import Cluster, problem_codes
from tests.support.models import assert_same_outputs, random_frame, whole_model
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def profile_of(node):
    node.wait_until(lambda status: status["plan"])
    return node.command("observe")["profile"]


def cached_models(state_dir):
    return {path: path.stat().st_ino for path in state_dir.rglob("*.model")}


def test_the_state_dir_is_used_as_it_is(old, new, model, tmp_path):
    state_dir = tmp_path / "state"
    (learned,) = FIXTURES.glob("checkpoints/learner/*")
    sections = {
        "node": {"state_dir": state_dir},
        "pipeline": {"model": model},
        "agent": {"learn": True, "checkpoint": FIXTURES / "checkpoints/dqn.safetensors"},
    }
    with Cluster() as cluster:
        before = old.node(cluster, "a", **sections)
        profile, saved = profile_of(before), before.command("save_checkpoint")
        assert before.stop() == 0
        models = cached_models(state_dir)
        # Without PyTorch the release learned nothing, so its file gets weights that differ.
        (weights,) = state_dir.rglob("*.safetensors")
        shutil.copy(learned, weights)

        after = new.node(cluster, "a", **sections)
        # A second timing would never give the same figures.
        assert losses(profile, profile_of(after)) == []
        assert losses(saved, after.command("save_checkpoint")) == []
        assert "bad_checkpoint" not in problem_codes(after.status())
        with Client(after.socket) as client:
            assert_same_outputs(client.infer(random_frame()), whole_model(model)(random_frame()))

    assert len(models) == 1
    assert cached_models(state_dir) == models
    assert weights.read_bytes() == learned.read_bytes()


@pytest.mark.parametrize("way", ["restore", "run"])
def test_clocks_that_a_killed_release_left_low_are_put_back(old, new, model, way):
    with Cluster() as cluster:
        as_found = limits_khz(make_board("pi4b", cluster.folder / "untouched"))
        killed = old.node(cluster, "a", pipeline={"model": model})
        killed.wait_until(lambda status: status["plan"])
        killed.command("pin", frequency_mhz=900)
        wait_for(lambda: limits_khz(killed.root)["policy0"][1] == 900_000, what="the pin")
        killed.stop(signal.SIGKILL)
        assert limits_khz(killed.root) != as_found

        if way == "restore":
            new.placerd("restore", "-c", killed.config_path)
        else:
            same_board = {name: killed.config[name] for name in ("node", "hardware")}
            successor = new.node(cluster, "a", **same_board)
            successor.wait_until()
            assert successor.stop() == 0
        assert limits_khz(killed.root) == as_found


@pytest.mark.parametrize("subcommand", ["check", "doctor", "profile", "plan"])
def test_json_output_keeps_its_fields(old, new, model, tmp_path, subcommand):
    config = tmp_path / "config.yaml"
    root = make_board("pi4b", tmp_path / "root")
    config.write_text(
        f"node: {{state_dir: state, runtime_dir: .}}\n"
        f"hardware: {{root: {root}, vcgencmd: null}}\nmetrics: {{listen: null}}\n"
    )
    arguments = {
        "check": ["-c", config],
        "doctor": ["-c", config],
        "profile": [model],
        "plan": [model, "--bandwidth-mbps", 100],
    }[subcommand]

    released = outline(old.json(subcommand, *arguments))
    assert released
    assert losses(released, outline(new.json(subcommand, *arguments))) == []
