"""Lending and a rotation of the key, beside release 0.1.0."""

import secrets

import pytest

from tests.support.cluster import Cluster
from tests.support.load import Load
from tests.support.models import tiny_cnn

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def wait_for_frames_on(peer, head):
    head.pin_split(0)

    def came_back(_status):
        stages = head.command("observe")["traffic"]["stages"]
        return any(stage["node"] == peer.name for stage in stages)

    head.wait_until(came_back)


def test_an_old_head_gets_a_new_peer_that_has_a_guest_and_two_keys(old, new, model):
    with Cluster() as cluster:
        other, key = tiny_cnn(cluster.folder / "other.onnx", seed=1), cluster.folder / "new.key"
        key.write_text(secrets.token_hex(32))
        keys = {"key_file": key, "previous_key_file": cluster.key_file}
        peer = new.node(cluster, "p", cluster=keys)
        first = new.node(cluster, "a", pipeline={"model": other}, cluster=keys | {"peers": ["p"]})
        first.wait_for_peers("p")
        with Load(first.socket, other, frames_per_s=20):
            second = old.node(cluster, "b", pipeline={"model": model})
            second.wait_until(lambda status: status["plan"])
            with Load(second.socket, model, frames_per_s=20):
                second.wait_for_peers("p")
                for head in (second, first):
                    wait_for_frames_on(peer, head)
                assert {guest["head"] for guest in peer.status()["guests"]} == {"a", "b"}


def test_an_old_peer_keeps_one_head_even_one_with_two_keys(old, new, model):
    with Cluster() as cluster:
        key = cluster.folder / "new.key"
        key.write_text(secrets.token_hex(32))
        keys = {"key_file": key, "previous_key_file": cluster.key_file}
        peer = old.node(cluster, "p")
        first = new.node(cluster, "a", pipeline={"model": model}, cluster=keys)
        first.wait_for_peers("p")
        with Load(first.socket, model, frames_per_s=20):
            wait_for_frames_on(peer, first)
            second = new.node(cluster, "b", pipeline={"model": model})
            second.wait_for_peers("a")
            first.wait_for_peers("b", "p")
            assert peer.status()["serving"] == "a"
            assert "no longer serving" not in peer.log
