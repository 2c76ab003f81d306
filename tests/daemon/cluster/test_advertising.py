import pytest

from placerd.daemon.cluster.advertising import reachable_address
from placerd.support.addresses import Address
from tests.chaos.lan import Lan
from tests.support.broker import Listener
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for


@pytest.mark.parametrize(
    ("listening", "towards_broker", "advertised"),
    [
        ("0.0.0.0", "192.0.2.7", "192.0.2.7"),
        ("::", "2001:db8::7", "2001:db8::7"),
        ("::", "192.0.2.7", "192.0.2.7"),
        ("192.0.2.9", "192.0.2.7", "192.0.2.9"),
    ],
)
def test_the_way_to_the_broker_is_advertised(listening, towards_broker, advertised):
    assert reachable_address(Address(listening, 9), towards_broker) == Address(advertised, 9)


def test_an_ipv4_listener_never_advertises_ipv6():
    assert ":" not in reachable_address(Address("0.0.0.0", 9), "2001:db8::7").host


@pytest.fixture
def host():
    """It has a LAN address, and 172.17.0.1 on a docker0 with one container."""
    with Lan("host") as lan:
        host = lan.hosts["host"]
        host.run("ip link add inside up master docker0 type veth peer name container")
        host.run("ip link set container up")
        yield host


@pytest.mark.parametrize("broker_host", ["127.0.0.1", "172.17.0.1"])
def test_a_node_beside_its_broker_advertises_its_lan_address(host, broker_host):
    with host.entered(), Cluster(host=broker_host) as cluster, Listener(cluster.broker) as mqtt:
        cluster.node("a", cluster={"listen": "0.0.0.0:10848"})
        heard = wait_for(lambda: mqtt.documents("placerd/default/a/announce"))
    assert heard[0]["body"]["address"] == {"host": host.host, "port": 10848}


def test_the_default_route_decides_between_two_networks(host):
    host.run("ip link add wifi up type veth peer name air")
    host.run("ip link set air up")
    host.run("ip address add 192.0.2.7/24 dev wifi")
    host.run("ip route add default via 192.0.2.1")
    with host.entered():
        wait_for(lambda: reachable_address(Address("0.0.0.0", 9), "127.0.0.1").host == "192.0.2.7")
