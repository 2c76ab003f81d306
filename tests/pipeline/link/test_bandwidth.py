import contextlib
import socket

import psutil
import pytest

from placerd.core.plan import Route
from placerd.demo.rig.relay import BYTES_PER_S_PER_MBPS, Relay
from placerd.pipeline import Client
from placerd.pipeline.link import bandwidth
from placerd.pipeline.link.bandwidth import Arrivals, BandwidthEstimate, BandwidthMeter
from placerd.support.addresses import Address
from tests.support.load import Load
from tests.support.models import random_frame, tiny_cnn
from tests.support.shaped_link import ShapedLink
from tests.support.waiting import wait_for
from tests.support.workers import follow, lease, workers

PACKET_BYTES = 1000


class Path:
    """Plays messages to a meter, packet by packet, on a clock of its own."""

    def __init__(self):
        self.meter, self.now_s, self._total_bytes = BandwidthMeter(), 0.0, 0

    def carry(self, size_bytes, rate, *, burst_bytes=0, read_late_s=0.0):
        for sent in range(PACKET_BYTES, size_bytes + 1, PACKET_BYTES):
            last = sent == size_bytes
            self.now_s += last * read_late_s + (
                1e-5 if sent <= burst_bytes else PACKET_BYTES / rate
            )
            self._total_bytes += PACKET_BYTES
            arrived = Arrivals(self._total_bytes, quiet_s=0.0)
            self.meter.note(self.now_s, arrived, completed=last, mid_message=not last)

    @property
    def rate(self):
        return self.meter.bytes_per_s(self.now_s)


@pytest.mark.parametrize("trouble", [{}, {"burst_bytes": 32_000}, {"read_late_s": 0.3}])
def test_the_meter_gives_the_capacity_and_not_the_offered_load(trouble):
    path = Path()
    for _ in range(5):
        path.now_s += 0.4
        path.carry(60_000, 1e6, **trouble)
    assert path.rate == pytest.approx(1e6, rel=0.05)


def test_a_busy_reader_of_small_messages_does_not_make_a_fast_link_look_slow():
    path = Path()
    for _ in range(100):
        path.carry(50_000, 40e6, read_late_s=0.003)
    assert path.rate is None
    path.carry(1_000_000, 40e6, read_late_s=0.003)
    assert path.rate == pytest.approx(40e6, rel=0.01)


def test_one_stalled_message_among_many_quick_ones_is_not_the_link():
    path = Path()
    for _ in range(100):
        path.carry(50_000, 40e6)
    path.carry(10_000, 250_000)
    assert path.rate is None


def test_time_that_data_lay_unread_is_not_the_links():
    meter = BandwidthMeter()
    reads = [(0.0, 1_000, 0.0), (0.01, 11_000, 0.0), (0.51, 61_000, 0.45)]
    for now_s, total_bytes, quiet_s in reads:
        meter.note(now_s, Arrivals(total_bytes, quiet_s), completed=0, mid_message=True)
    assert meter.bytes_per_s(0.51) == pytest.approx(1e6)


def test_the_meter_follows_a_tenfold_fall_within_a_second():
    path = Path()
    path.carry(3_000_000, 1e6)
    path.carry(101_000, 1e5)
    assert path.rate == pytest.approx(1e5, rel=0.01)


def test_the_meter_says_nothing_about_small_messages_or_old_ones():
    path = Path()
    for _ in range(100):
        path.carry(PACKET_BYTES, 1e5)
    assert path.rate is None
    path.carry(50_000, 1e5)
    path.now_s += 2
    assert path.rate is None


def idle_link(rate_at, duration_s):
    """Probe a path for a while. Gives the time, bytes sent and estimate of each quarter second."""
    estimate, path = BandwidthEstimate(), Path()
    while path.now_s < duration_s:
        path.now_s += 0.25
        sent_bytes = 0
        while size := estimate.start_probe(path.now_s):
            path.carry(size - size % PACKET_BYTES, rate_at(path.now_s))
            estimate.end_probe(path.now_s, path.rate)
            sent_bytes += size
        yield path.now_s, sent_bytes, estimate.bytes_per_s


@pytest.mark.parametrize("mbps", [1, 2, 10, 50, 350])
def test_probes_take_under_one_percent_of_an_idle_link(mbps):
    rate = mbps * BYTES_PER_S_PER_MBPS
    steps = list(idle_link(lambda _: rate, 120))
    assert sum(size for _, size, _ in steps) < 0.01 * rate * 120
    assert steps[-1][2] == pytest.approx(rate, rel=0.01)


def test_probes_see_a_recovery_within_ten_seconds():
    steps = idle_link(lambda now_s: 250_000 if now_s < 31 else 12e6, 41)
    assert list(steps)[-1][2] == pytest.approx(12e6, rel=0.01)


@pytest.mark.parametrize(("lasts_s", "probes"), [(1.5, 2), (60, 6)])
def test_a_collapsed_link_is_probed_again_soon_but_not_for_long(lasts_s, probes):
    estimate, probed_s = BandwidthEstimate(), []
    estimate.update(0, 12e6)
    estimate.update(1, 1e5)
    for now_s in (quarter / 4 for quarter in range(5, 36)):
        if estimate.start_probe(now_s):
            probed_s.append(now_s)
            estimate.end_probe(now_s, 1e5 if now_s < 1 + lasts_s else 12e6)
    assert probed_s[0] < 2
    assert sum(time_s < 7 for time_s in probed_s) == probes


def test_a_link_that_carries_measured_traffic_is_not_probed():
    estimate = BandwidthEstimate()
    for now_s in range(60):
        estimate.update(now_s, 1e6)
        assert not estimate.start_probe(now_s + 0.5)


def test_the_kernel_counts_bytes_that_have_not_been_read():
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        sender = stack.enter_context(socket.create_connection(listener.getsockname()))
        receiver = stack.enter_context(listener.accept()[0])
        before = bandwidth.arrivals(receiver).total_bytes
        sender.sendall(bytes(1234))
        wait_for(lambda: bandwidth.arrivals(receiver).total_bytes == before + 1234)
        wait_for(lambda: 0.05 < bandwidth.arrivals(receiver).quiet_s < 30)


@contextlib.contextmanager
def through_relay(model):
    with workers() as start:
        head, peer = start("head", model=model), start("peer")
        with Relay(peer.address.port, rate_mbps=20) as relay:
            lease(head, peer, via={"peer": Address("127.0.0.1", relay.port)})
            yield head, peer, lambda mbps: setattr(relay, "rate_mbps", mbps)


@contextlib.contextmanager
def through_the_kernel(model):
    with ShapedLink() as link, workers() as start:
        link.limit(20)
        with link.near.entered():
            head = start("head", model=model)
        with link.far.entered():
            peer = start("peer", listener=socket.create_server((link.far.host, 0)))
        lease(head, peer)
        yield head, peer, link.limit


@pytest.mark.parametrize("shaped", [through_relay, through_the_kernel])
def test_a_real_link_is_measured_when_loaded_when_it_falls_and_when_idle(tmp_path, shaped):
    model = tiny_cnn(tmp_path / "tiny.onnx")

    def wait_for_estimate(mbps):
        def is_close():
            link = head.link_to("peer")
            return link and 0.8 < link.bandwidth_bytes_per_s / BYTES_PER_S_PER_MBPS / mbps < 1.2

        wait_for(is_close, what=f"an estimate of {mbps} Mbit/s")

    with shaped(model) as (head, peer, limit):
        follow(head, [peer], Route.cut("head", "peer", 1, head.profile.block_count))
        with Load(head.socket_path, model):
            wait_for_estimate(20)
            limit(2)
            wait_for_estimate(2)
        limit(10)
        wait_for_estimate(10)


def test_a_peer_does_not_wake_for_each_packet_of_a_frame(tmp_path):
    model, frames = tiny_cnn(tmp_path / "tiny.onnx", size=128), 3
    with through_the_kernel(model) as (head, peer, _), Client(head.socket_path) as client:
        follow(head, [peer], Route.cut("head", "peer", 1, head.profile.block_count))
        packets = frames * head.profile.blocks[0].output_bytes / 1500
        process = psutil.Process(peer.child.pid)
        before = process.num_ctx_switches().voluntary
        assert len(list(client.stream(frames * [random_frame(size=128)]))) == frames
        assert process.num_ctx_switches().voluntary - before < packets / 10
