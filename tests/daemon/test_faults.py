"""Something dies under load. Leaving a `Load` block asserts one right answer for each frame."""

import os
import signal

import pytest

from tests.support.boards import limits_khz, set_temperature
from tests.support.broker import Listener
from tests.support.cluster import problem_codes
from tests.support.load import Load
from tests.support.marks import slow
from tests.support.waiting import wait_for

AS_FOUND = {"policy0": (600_000, 1_500_000)}


@pytest.fixture
def pair(cluster, model):
    head, peer = cluster.node("a", pipeline={"model": model}), cluster.node("b")
    head.wait_for_peers("b")
    head.pin_split(2)
    return head, peer


def wait_until_computing(node):
    before = node.wait_until()["frames"]["computed_here"]
    node.wait_until(lambda status: status["frames"]["computed_here"] > before + 20)


def test_a_dead_peers_frames_run_at_home_until_it_returns(pair, model):
    head, peer = pair
    with Load(head.socket, model) as load:
        wait_until_computing(peer)
        peer.stop(signal.SIGKILL)
        load.slow_down_to(50)
        head.wait_until(lambda status: "pin_suspended" in problem_codes(status))
        load.wait_for_more()
        wait_until_computing(peer.start())


@pytest.mark.parametrize("number", [*slow(signal.SIGKILL), signal.SIGSTOP])
def test_dead_and_frozen_workers_are_replaced(pair, model, number):
    head, peer = pair
    # Frames pile up in a frozen worker; only a full pipeline is sure to have some in a killed one.
    with Load(head.socket, model, frames_per_s=50 if number == signal.SIGSTOP else None):
        for node in (peer, head):
            wait_until_computing(peer)
            pid = node.status()["worker_pid"]
            os.kill(pid, number)
            node.wait_until(lambda status, pid=pid: status["worker_pid"] not in (pid, None))
        wait_until_computing(peer)


def test_a_peer_governs_itself_once_its_head_is_dead(pair):
    head, peer = pair
    head.command("pin", split=2, frequency_mhz=900)
    wait_for(lambda: limits_khz(peer.root) != AS_FOUND)
    head.stop(signal.SIGKILL)
    peer.wait_until(lambda status: status["serving"] is None)
    wait_for(lambda: limits_khz(peer.root) == AS_FOUND)


def test_a_lost_broker_stops_nothing_and_commands_work_when_it_is_back(cluster, pair, model):
    head, peer = pair
    with Load(head.socket, model, frames_per_s=50):
        cluster.broker.stop()
        wait_for(lambda: head.command("observe")["nodes"]["b"]["stale"])
        wait_until_computing(peer)
        assert "no_broker" in problem_codes(head.status())

        cluster.broker.start()
        wait_for(lambda: not head.command("observe")["nodes"]["b"]["stale"])
        with Listener(cluster.broker) as mqtt:
            assert mqtt.command("a", "pin", split=1)["ok"]
        head.wait_until(lambda status: status["plan"]["split"] == 1)


def test_nodes_that_start_before_their_broker_find_each_other(cluster, model):
    cluster.broker.stop()
    head, _ = cluster.node("a", pipeline={"model": model}), cluster.node("b")
    head.wait_until(lambda status: status["plan"] and "no_broker" in problem_codes(status))
    cluster.broker.start()
    assert "no_broker" not in problem_codes(head.wait_for_peers("b"))


def test_a_peer_that_cannot_cool_down_is_spared(pair, model):
    head, peer = pair
    with Load(head.socket, model, frames_per_s=50) as load:
        wait_until_computing(peer)
        set_temperature(peer.root, 85)
        head.wait_until(lambda status: status["plan"]["split"] == status["model"]["blocks"])
        load.wait_for_more()
