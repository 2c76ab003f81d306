"""The README and the two-Pi guide, command for command, in blank containers: `make test-guide`."""

import json
import re
import subprocess

import pytest
from PIL import Image

from tests.service.debian import REPOSITORY
from tests.service.pi import blank_pi, copy_source
from tests.support.models import tiny_cnn
from tests.support.system import require_program
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

GUIDE = (REPOSITORY / "docs/two-pis.md").read_text()
README = (REPOSITORY / "README.md").read_text()


def blocks(page, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def readme_block(word, language="sh"):
    [block] = (block for block in blocks(README, language) if word in block)
    return block


def status(pi):
    return json.loads(pi.run("placerd status --json"))


def connect(pis):
    """A cable, the names that mDNS would give, and the answers that ssh would ask for."""
    one, two = pis.values()
    cable = f"link add eth0 netns {one.pid} type veth peer name eth0 netns {two.pid}"
    subprocess.run([require_program("ip", package="iproute2"), *cable.split()], check=True)
    for number, pi in enumerate(pis.values(), start=1):
        pi.run(
            f"ip address add 192.0.2.{number}/24 dev eth0; ip link set eth0 up\n"
            "printf '192.0.2.%s pi%s.local\\n' 1 1 2 2 >>/etc/hosts"
        )
    two.run("ssh-keygen -q -N '' -t ed25519 -f ~/.ssh/id_ed25519", "pi")
    two.run("echo StrictHostKeyChecking accept-new >.ssh/config", "pi")
    public_key = two.run("cat .ssh/id_ed25519.pub", "pi")
    one.run(f"mkdir .ssh; echo '{public_key}' >.ssh/authorized_keys", "pi")


def test_the_readme_leads_an_ordinary_user_to_results(tmp_path):
    with blank_pi(tmp_path, "pi1") as pi:
        copy_source(pi, "/home/pi/placerd")
        tiny_cnn(pi.path("/home/pi/model.onnx"), size=96)
        # Not in the home folder itself, where Python would import placerd from the clone.
        project = pi.path("/home/pi/project")
        (project / "photos").mkdir(parents=True)
        for colour in ("red", "green", "blue"):
            Image.new("RGB", (320, 240), colour).save(project / f"photos/{colour}.jpg")
        (project / "classify.py").write_text(readme_block("Client", "python"))

        pi.run("cd placerd\n" + readme_block("install.sh"), "pi")

        classes = pi.run("cd project; /opt/placerd/venv/bin/python classify.py", "pi").split()
        assert len(classes) == 3
        assert all(int(each) in range(10) for each in classes)
        assert "pi1: head" in pi.run("placerd status", "pi")


def test_the_guide_leads_to_a_working_cluster_and_two_measurements(tmp_path):
    with blank_pi(tmp_path, "pi1") as pi1, blank_pi(tmp_path, "pi2") as pi2:
        pis = {"pi1": pi1, "pi2": pi2}
        connect(pis)
        for pi in pis.values():
            copy_source(pi, "/home/pi/placerd")
        tiny_cnn(pi1.path("/home/pi/model.onnx"), size=96)

        printed = []
        for block in blocks(GUIDE):
            where = re.match(r"# on (\w+)\n", block)[1]
            # The only departure from the page: its minutes are cut to seconds.
            script = re.sub(r"(--seconds|sleep) \d+", r"\1 8", block)
            for pi in pis.values() if where == "both" else [pis[where]]:
                printed.append(pi.run(script, "pi"))
                print(script, printed[-1], sep="\n")

        ondemand, placerd = printed[-2:]
        for figures in (ondemand, placerd):
            assert float(re.search(r"([\d.]+) frames/s", figures)[1]) > 0
        assert "pi2: from 35 °C" in placerd

        wait_for(lambda: [p["node"] for p in status(pi1)["peers"] if p["usable"]] == ["pi2"])
        pi1.run(readme_block("mosquitto_pub"), "pi")
        wait_for(lambda: status(pi1)["overrides"], what="the pin")
        wait_for(lambda: status(pi1)["plan"]["split"] == 3, what="the pinned split")
        assert "Traceback" not in pi1.journal() + pi2.journal()
