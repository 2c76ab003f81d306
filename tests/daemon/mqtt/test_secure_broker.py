"""Against the example Mosquitto config: TLS, logins and the ACL."""

import datetime
import ipaddress
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.broker import Listener
from tests.support.cluster import Cluster, problem_codes
from tests.support.system import placerd, require_program
from tests.support.waiting import wait_for

EXAMPLE = Path(__file__).parents[3] / "monitoring/mosquitto"
PASSWORD = "correct horse ü"


def write_certificate(folder):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "broker")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(loopback, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    folder.mkdir()
    (folder / "server.crt").write_bytes(certificate.public_bytes(pem))
    (folder / "server.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / "server.crt"


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    etc = tmp_path_factory.mktemp("mosquitto")
    ca_file = write_certificate(etc / "certs")
    shutil.copy(EXAMPLE / "placerd.acl", etc)
    (etc / "placerd.passwd").touch(0o600)
    passwd = require_program("mosquitto_passwd", package="mosquitto")
    for user in ("placerd", "operator", "viewer"):
        subprocess.run([passwd, "-b", etc / "placerd.passwd", user, PASSWORD], check=True)
    (etc / "password").write_text(f"{PASSWORD}\r\n")
    settings = (EXAMPLE / "placerd.conf").read_text().replace("/etc/mosquitto", str(etc))
    with Cluster(settings=re.sub(r"(?m)^listener .*", "", settings)) as cluster:
        yield (
            cluster,
            {
                "tls": True,
                "username": "placerd",
                "password_file": etc / "password",
                "ca_file": ca_file,
            },
        )


def test_nodes_pair_up_operators_command_and_viewers_only_look(secure, model):
    cluster, login = secure
    head = cluster.node("a", pipeline={"model": model}, mqtt=login, node={"log_level": "debug"})
    cluster.node("b", mqtt=login)
    head.wait_for_peers("b")

    def connect(user):
        return Listener(cluster.broker, login=(user, PASSWORD), ca_file=login["ca_file"])

    with connect("viewer") as viewer, connect("operator") as operator, connect("placerd") as node:
        viewer.publish("placerd/default/a/command", "pause")
        assert operator.command("a", "pin", split=1)["result"]["paused"] is False
        wait_for(lambda: viewer.payloads("placerd/default/b/state"))
        wait_for(lambda: node.payloads("placerd/default/b/plan"))
    assert {message.topic.split("/")[-1] for message in viewer.messages} == {
        "state",
        "availability",
    }

    shown = [head.log, str(head.metrics()), *(str(message.payload) for message in node.messages)]
    for secret in (PASSWORD[:13], cluster.key_file.read_text()):
        assert not [text for text in shown if secret in text]


def test_a_wrong_password_is_named_by_the_daemon_and_the_doctor(secure):
    cluster, login = secure
    wrong = cluster.folder / "wrong"
    wrong.write_text("guess")
    node = cluster.node("c", mqtt=login | {"password_file": wrong})
    node.wait_until(lambda status: "no_broker" in problem_codes(status))
    assert "refused this node (Not authorized)" in node.log
    report = json.loads(placerd("doctor", "-c", node.config_path, "--json").stdout)
    assert "no_broker" in problem_codes(report)


def test_a_broker_with_an_unknown_certificate_is_not_trusted(secure):
    cluster, login = secure
    node = cluster.node("d", mqtt=login | {"ca_file": None})
    node.wait_until(lambda status: "no_broker" in problem_codes(status))
    assert "certificate verify failed" in node.log
