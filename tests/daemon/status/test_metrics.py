import contextlib
import socket
import subprocess
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from placerd.core.board import Fan
from placerd.core.errors import PlacerdError
from placerd.core.plan import Route
from placerd.core.problem import Problem
from placerd.daemon.status.metrics import MAX_CONNECTIONS, MetricsServer
from placerd.daemon.status.status import ModelSummary, Totals
from placerd.support.addresses import Address
from tests.support.scrape import get, samples
from tests.support.statuses import (
    GUEST,
    bare_status,
    busy_totals,
    head_status,
    model_state,
    plan_status,
)
from tests.support.system import require_program
from tests.support.waiting import wait_for


def server_at(host, port=0):
    return MetricsServer(Address(host, port), lambda: (bare_status(), Totals()), lambda: True)


@pytest.fixture
def node():
    node = SimpleNamespace(status=head_status(), totals=busy_totals(), healthy=True)
    listen = Address("127.0.0.1", 0)
    with MetricsServer(listen, lambda: (node.status, node.totals), lambda: node.healthy) as server:
        node.port = server.port
        node.get = lambda path: get(f"http://127.0.0.1:{server.port}{path}")
        node.scrape = lambda: samples(node.get("/metrics")[1])
        yield node


@pytest.mark.parametrize("state", [(head_status(), busy_totals()), (bare_status(), Totals())])
def test_promtool_finds_no_fault(node, state):
    node.status, node.totals = state
    command = [require_program("promtool", package="prometheus"), "check", "metrics"]
    done = subprocess.run(command, input=node.get("/metrics")[1], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_values_are_in_base_units(node):
    expected = {
        "placerd_info{cluster=default,model=resnet18.onnx,node=porch,role=head,version=1.2.3}": 1,
        "placerd_temperature_celsius": 61.5,
        "placerd_cpu_frequency_hertz{domain=policy0,kind=actual}": 1.2e9,
        "placerd_cpu_frequency_hertz{domain=policy0,kind=limit}": 1.4e9,
        "placerd_route_share_ratio{route=porch[0:6] > shed[6:14]}": 1,
        "placerd_throttled{reason=under_voltage}": 0,
        "placerd_link_bandwidth_bytes_per_second{peer=shed}": 1e7,
        "placerd_link_round_trip_seconds{peer=shed}": 0.0025,
        "placerd_peers": 1,
        "placerd_ready": 1,
        "placerd_source_up{source=default}": 1,
        "placerd_source_frames_total{outcome=lost,source=default}": 2,
        "placerd_split_block": 6,
        "placerd_frames_total{outcome=delivered}": 90,
        "placerd_stage_frames_total": 90,
        "placerd_frame_latency_seconds_bucket{le=0.01}": 4,
        "placerd_frame_latency_seconds_count": 24,
        "placerd_energy_joules_total{source=estimated}": 520,
        "placerd_decision_duration_seconds_sum": 0.4,
    }
    scraped = node.scrape()
    assert {name: scraped.get(name) for name in expected} == expected


def test_a_fan_has_series_for_what_it_can_tell(node):
    jammed = Fan(name="fan1", rpm=0, duty_ratio=0.98, stopped=True)
    node.status = head_status(fans=(jammed, Fan(name="fan2", rpm=None, duty_ratio=0.3)))
    assert {name: value for name, value in node.scrape().items() if "_fan_" in name} == {
        "placerd_fan_speed_rpm{fan=fan1}": 0,
        "placerd_fan_duty_ratio{fan=fan1}": 0.98,
        "placerd_fan_duty_ratio{fan=fan2}": 0.3,
        "placerd_fan_stopped{fan=fan1}": 1,
        "placerd_fan_stopped{fan=fan2}": 0,
    }


def test_each_guest_has_its_demand_and_its_share(node):
    node.status = head_status(guests=(GUEST,))
    seen = node.scrape()
    assert seen["placerd_guest_demand_ratio{head=gate}"] == 0.25
    assert seen["placerd_guest_share_ratio{head=gate}"] == 0.5


def test_a_departed_peer_leaves_no_series(node):
    assert any("=shed" in name or "> shed" in name for name in node.scrape())
    node.status = head_status(peers=(), plan=plan_status(Route.whole("porch", 14)))
    assert not any("=shed" in name or "> shed" in name for name in node.scrape())


def test_what_is_not_known_has_no_series_rather_than_a_zero(node):
    node.status, node.totals = bare_status(), Totals()
    unknown = {"placerd_temperature_celsius", "placerd_split_block", "placerd_broker_connected"}
    assert not unknown & set(node.scrape())


def test_routes_that_differ_only_in_a_codec_are_one_series(node):
    routes = [replace(Route.cut("porch", "shed", 6, 14, c), share=0.5) for c in ("raw", "zstd")]
    node.status = head_status(plan=plan_status(*routes))
    assert node.scrape()["placerd_route_share_ratio{route=porch[0:6] > shed[6:14]}"] == 1


def test_a_models_name_stays_inside_its_label(node):
    name = 'a"} 1\nforged 1\n\\'
    node.status = head_status(model=ModelSummary(name=name, id=None, blocks=None))
    assert [series for series in node.scrape() if "forged" in series] == [
        f"placerd_info{{cluster=default,model={name},node=porch,role=head,version=1.2.3}}",
        f"placerd_model_info{{file={name},model=default,objective=throughput,revision=cd34}}",
    ]


def test_healthz_follows_the_loops(node):
    assert node.get("/healthz") == (200, "ok\n")
    node.healthy = False
    assert node.get("/healthz")[0] == 503
    assert node.get("/other")[0] == 404


def test_idle_callers_are_limited_and_their_places_come_back(node):
    def answers():
        with contextlib.suppress(OSError):
            return node.get("/healthz")[0] == 200

    with contextlib.ExitStack() as idle:
        for _ in range(MAX_CONNECTIONS):
            idle.enter_context(socket.create_connection(("127.0.0.1", node.port)))
        assert not answers()
    wait_for(answers)


def test_ipv6():
    with server_at("::1") as server:
        assert get(f"http://[::1]:{server.port}/healthz")[0] == 200


def test_a_port_in_use_is_named_and_is_free_again_afterwards():
    with server_at("127.0.0.1") as first:
        port = first.port
        said = f"127.0.0.1:{port}: the port is in use. Set metrics.listen"
        with pytest.raises(PlacerdError, match=said), server_at("127.0.0.1", port):
            pass
    with server_at("127.0.0.1", port):
        assert get(f"http://127.0.0.1:{port}/healthz")[0] == 200


def test_readyz_names_what_stops_results_while_healthz_stays_well(node):
    assert node.get("/readyz") == (200, "ok\n")
    down = Problem(code="source", message="The camera is down.", fix="Plug it in.")
    node.status = head_status(problems=(*node.status.problems, down))
    assert node.get("/readyz") == (503, f"{down}\n")
    assert node.get("/healthz") == (200, "ok\n")


def test_work_for_other_heads_decides_readiness_only_on_a_node_with_no_model(node):
    failing = (Problem(code="frames_failing", message="Every frame fails."),)
    head = head_status(problems=failing)
    own = replace(head, models={"default": model_state(head, problems=failing)})
    for status, code in ((head, 200), (own, 503), (replace(head, models={}), 503)):
        node.status = status
        assert node.get("/readyz")[0] == code


def test_a_node_is_not_ready_while_its_model_loads_or_a_loop_is_stalled(node):
    node.status = head_status(plan=None, ready=False)
    assert node.get("/readyz") == (503, "The model resnet18.onnx is still being loaded.\n")
    node.status, node.healthy = bare_status(), False
    assert node.get("/readyz") == (503, "a control loop has stalled\n")
