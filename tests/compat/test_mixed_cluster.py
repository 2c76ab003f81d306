"""Nodes are upgraded one at a time, so each version must work as the other's head and peer."""

import contextlib
import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from placerd.daemon.commands.control_socket import request
from placerd.pipeline import Client, UnavailableError
from tests.compat.samples import losses, outline
from tests.support.boards import limits_khz
from tests.support.broker import Listener
from tests.support.cluster import Cluster
from tests.support.models import assert_same_outputs, random_frame, tiny_cnn, whole_model
from tests.support.scrape import get
from tests.support.swapping import reload_and_wait
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

USER_PROGRAM = Path(__file__).parent / "release/user_program.py"
BLOCKS = 4
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pixels(seed):
    """Of the model's own size, so that the right answer does not depend on resizing."""
    colour = np.random.default_rng(seed).integers(0, 200, 3)
    return (colour + np.random.default_rng(seed).integers(0, 56, (32, 32, 3))).astype(np.uint8)


def as_input(picture):
    return {"input": ((picture / 255 - MEAN) / STD).transpose(2, 0, 1)[None].astype(np.float32)}


def computed(node):
    return node.status()["frames"]["computed_here"]


@pytest.fixture(scope="module", params=["old head", "new head"])
def roles(request, old, new):
    """The head's version, and the other."""
    return (old, new) if request.param == "old head" else (new, old)


@pytest.fixture(scope="module")
def mixed(roles, model):
    with Cluster() as cluster, Listener(cluster.broker) as mqtt:
        head = roles[0].node(cluster, "a", pipeline={"model": model, "transfer_precision": "int8"})
        peer = roles[1].node(cluster, "b", mqtt={"commands": "signed"})
        head.wait_for_peers("b")
        yield SimpleNamespace(head=head, peer=peer, mqtt=mqtt)


def pin_route(head, *stages):
    routes = [{"stages": list(stages), "share": 1.0}]
    head.command("pin", routes=routes)
    head.wait_until(lambda s: not losses(routes, s["plan"]["routes"]) and not s["pending_plan"])


def stage(node, start, end, codec="raw"):
    return {"node": node, "start": start, "end": end, "codec": codec}


def pin_cut(head, split, codec="raw"):
    stages = (stage("a", 0, split), stage("b", split, BLOCKS, codec))
    pin_route(head, *(each for each in stages if each["start"] < each["end"]))


def takes_pin(head, **pin):
    return request(head.control_socket, {"command": "pin", **pin})["ok"]


def infer_on_peer(mixed, frame):
    """A head reruns at home what its peer could not do, which would hide a broken link."""
    before = computed(mixed.peer), mixed.head.status()["frames"]
    with Client(mixed.head.socket) as client:
        outputs = client.infer(frame)
    mixed.peer.wait_until(lambda status: status["frames"]["computed_here"] > before[0])
    after = mixed.head.wait_until(lambda s: s["frames"]["delivered"] > before[1]["delivered"])
    assert after["frames"]["rerun"] == before[1]["rerun"]
    return outputs


def test_the_two_pythons_hold_different_code(old, new):
    where = "import placerd.core.plan as module; print(module.__file__)"
    assert Path(old.run("-c", where).strip()).is_relative_to(Path(old.python).parents[1])
    assert old.run("-c", where) != new.run("-c", where)


@pytest.mark.parametrize("split", range(BLOCKS))
def test_tensors_and_pictures_give_the_whole_models_outputs(mixed, model, split):
    pin_cut(mixed.head, split)
    frame, picture = random_frame(split), pixels(split)
    assert_same_outputs(infer_on_peer(mixed, frame), whole_model(model)(frame))
    assert_same_outputs(infer_on_peer(mixed, picture), whole_model(model)(as_input(picture)))


@pytest.mark.parametrize(
    ("codec", "tolerance"),
    [
        ("zstd", 1e-4),
        ("float16", 2e-3),
        ("float16_zstd", 2e-3),
        ("int8", 0.02),
        ("int8_zstd", 0.02),
    ],
)
def test_each_codec_is_understood(mixed, model, codec, tolerance):
    pin_cut(mixed.head, 2, codec)
    frame = random_frame()
    assert_same_outputs(infer_on_peer(mixed, frame), whole_model(model)(frame), tolerance=tolerance)


def test_the_other_versions_client_gets_right_outputs(mixed, roles, model, tmp_path):
    pin_cut(mixed.head, 0)
    frames = [random_frame(seed) for seed in range(20)]
    inputs, picture, outputs = (tmp_path / name for name in ("in.npy", "in.png", "out.npz"))
    np.save(inputs, [frame["input"] for frame in frames])
    Image.fromarray(pixels(0)).save(picture)

    printed = roles[1].run(USER_PROGRAM, mixed.head.socket, inputs, picture, outputs)

    assert "no such input" in printed
    right = [whole_model(model)(each)["output"] for each in (*frames, as_input(pixels(0)))]
    expected = {"single": right[0], "streamed": np.array(right[:-1]), "picture": right[-1]}
    with np.load(outputs) as actual:
        assert_same_outputs(dict(actual), expected)


def test_the_head_sets_the_peers_clock(mixed):
    mixed.head.command("pin", split=2, frequency_mhz=1100)
    wait_for(lambda: limits_khz(mixed.peer.root)["policy0"][1] == 1_100_000, what="the clock")


def test_the_other_versions_ctl_and_status_work(mixed, roles):
    config = ("-c", mixed.head.config_path)
    roles[1].placerd("ctl", *config, "pin", "split=1", "frequency_mhz=1200")
    mixed.head.wait_until(lambda status: status["plan"]["split"] == 1)

    status = roles[1].json("status", *config)
    assert status["overrides"]["pin"] == {"split": 1, "frequency_mhz": 1200}
    assert "tiny" in roles[1].placerd("status", *config)


def test_the_other_versions_signed_commands_are_obeyed(mixed, roles):
    ctl = ("ctl", "-c", mixed.peer.config_path, "--node", "b")
    assert roles[0].json(*ctl, "set", "temperature_limit_c=66")["ok"]
    mixed.peer.wait_until(lambda status: status["temperature_limit_c"] == 66)


def test_both_versions_use_the_same_topics(mixed):
    for node in "ab":
        topic = f"placerd/default/{node}"
        state = wait_for(lambda topic=topic: mixed.mqtt.documents(f"{topic}/state"))[-1]
        assert (state["version"], state["node"]) == (1, node)
        assert mixed.mqtt.payloads(f"{topic}/availability")[-1] == b"online"
    assert mixed.mqtt.command("a", "status")["result"]["role"] == "head"
    mixed.mqtt.publish("placerd/default/all/command", {"id": "to all", "command": "status"})
    wait_for(lambda: "to all" in [r["id"] for r in mixed.mqtt.documents("placerd/default/a/reply")])


def test_a_frame_passes_through_peers_of_both_versions(roles, model):
    with Cluster() as cluster:
        head = roles[0].node(cluster, "a", pipeline={"model": model})
        peers = roles[1].node(cluster, "b"), roles[0].node(cluster, "c")
        head.wait_for_peers("b", "c")
        for first, second in itertools.permutations("bc"):
            pin_route(head, stage("a", 0, 1), stage(first, 1, 2), stage(second, 2, BLOCKS))
            last = peers["bc".index(second)]
            outputs = infer_on_peer(SimpleNamespace(head=head, peer=last), random_frame())
            assert_same_outputs(outputs, whole_model(model)(random_frame()))


def test_a_sources_results_are_right_with_the_model_split(roles, model, tmp_path):
    for seed in range(4):
        Image.fromarray(pixels(seed)).save(tmp_path / f"{seed}.png")
    source = {"uri": str(tmp_path), "loop": True, "max_fps": 10}
    topic = "placerd/default/a/result"
    with Cluster() as cluster, Listener(cluster.broker) as mqtt:
        head = roles[0].node(cluster, "a", pipeline={"model": model}, source=source)
        peer = roles[1].node(cluster, "b")
        head.wait_for_peers("b")
        pin_cut(head, 2)
        earlier, before = len(mqtt.payloads(topic)), computed(peer)
        peer.wait_until(lambda status: status["frames"]["computed_here"] >= before + 12)
        wait_for(lambda: len(mqtt.payloads(topic)) >= earlier + 12, what="results")
        results = mqtt.documents(topic)[earlier:]

    assert {result["name"] for result in results} == {f"{seed}.png" for seed in range(4)}
    for result in results:
        assert result.keys() >= {
            "version",
            "frame",
            "name",
            "time",
            "position_s",
            "result",
            "error",
        }
        logits = whole_model(model)(as_input(pixels(int(result["name"][0]))))["output"][0]
        scores = np.exp(logits) / np.exp(logits).sum()
        best = np.argsort(-scores)[:5]
        assert [found["label"] for found in result["result"]] == list(map(str, best))
        assert [found["score"] for found in result["result"]] == pytest.approx(
            scores[best], abs=1e-3
        )


def test_an_old_worker_refuses_a_frame_that_names_a_model(old, model):
    with Cluster() as cluster:
        head = old.node(cluster, "a", pipeline={"model": model})
        head.wait_for_peers()
        with Client(head.socket, model="birds") as client, pytest.raises(UnavailableError):
            client.infer(random_frame())


def test_an_old_peer_works_on_one_of_several_models_and_follows_its_swap(old, new, model):
    with Cluster() as cluster:
        other = tiny_cnn(cluster.folder / "other.onnx", seed=1)
        models = {"other": {"file": other}, "default": {"file": model}}
        pair = SimpleNamespace(head=new.node(cluster, "a", models=models))
        pair.peer = old.node(cluster, "b")
        pair.head.wait_until(lambda status: status["ready"])
        on_peer = [{"stages": [stage("b", 0, BLOCKS)], "share": 1.0}]
        # The weights stay, so the old peer can tell the two revisions apart only by its offers.
        for swaps, mean in enumerate([(0.9, 0.9, 0.9), (0.1, 0.1, 0.1)], 1):
            pair.head.configure(models={"default": {"file": model, "mean": list(mean)}})
            assert reload_and_wait(pair.head, "default")["swaps"] == swaps
            # An old peer names no revision, so it can look ready until it begins to load anew.
            wait_for(lambda: takes_pin(pair.head, routes=on_peer), what="the old peer")
            pair.head.wait_until(lambda s: s["plan"] and not losses(on_peer, s["plan"]["routes"]))
            frame = ((pixels(0) / 255 - mean) / STD).transpose(2, 0, 1)[None].astype(np.float32)
            before = computed(pair.peer)
            with Client(pair.head.socket) as client:
                while computed(pair.peer) < before + 3:
                    outputs = client.infer(pixels(0))
                    assert_same_outputs(outputs, whole_model(model)({"input": frame}))
        with Client(pair.head.socket, model="other") as client:
            assert_same_outputs(client.infer(random_frame()), whole_model(other)(random_frame()))
        routes = pair.head.status()["models"]["other"]["plan"]["routes"]
        assert {stage["node"] for route in routes for stage in route["stages"]} == {"a"}


@contextlib.contextmanager
def working_head(version, model):
    with Cluster() as cluster:
        head = version.node(cluster, "a", pipeline={"model": model})
        peer = version.node(cluster, "b")
        head.wait_for_peers("b")
        head.command("pin", split=2, frequency_mhz=1200)
        head.wait_until(lambda status: status["plan"]["split"] == 2 and not status["pending_plan"])
        infer_on_peer(SimpleNamespace(head=head, peer=peer), random_frame())
        with Listener(cluster.broker, "placerd/default/a/#") as late:
            wait_for(
                lambda: sum(each.retain for each in late.messages) >= 2, what="retained topics"
            )
        yield head, [each.topic for each in late.messages if each.retain]


def shown(head, retained_topics):
    series = (f"{name}{[label for label, _ in labels]}" for name, *labels in head.metrics())
    return {
        # The parts left out are empty or not by chance.
        "status": outline(
            head.status() | dict.fromkeys(["pending_plan", "runners_up", "problems"])
        ),
        "observe": outline(head.command("observe") | dict.fromkeys(["pending", "traffic"])),
        "metrics": dict.fromkeys(series),
        "healthz": get(f"http://{head.config['metrics']['listen']}/healthz"),
        "retained": dict.fromkeys(retained_topics),
    }


def test_a_running_node_shows_all_that_the_release_showed(old, new, model):
    with working_head(old, model) as running:
        released = shown(*running)
    with working_head(new, model) as running:
        # Some series appear only after a few periods.
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not losses(released, shown(*running)), timeout_s=15)
        assert losses(released, shown(*running)) == []
