"""The README and the two-Pi guide, command for command, in blank containers: `make test-guide`."""

import io
import json
import re
import subprocess

import av
import pytest
from PIL import Image

from tests.service.debian import REPOSITORY
from tests.service.pi import blank_pi, copy_source, status
from tests.support import resnet
from tests.support.cameras import RtspCamera
from tests.support.models import tiny_cnn
from tests.support.system import require_program
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

GUIDE = (REPOSITORY / "docs/two-pis.md").read_text()
README = (REPOSITORY / "README.md").read_text()


def blocks(page, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def readme_block(word, language="sh"):
    [block] = (block for block in blocks(README, language) if word in block)
    return block


def follow(page, pis):
    """Run each block of commands where its first line says. Returns what each printed."""
    printed = []
    for block in blocks(page):
        where = re.match(r"# on (\w+)\n", block)[1]
        # The only departure from the page: its minutes are cut to seconds.
        script = re.sub(r"(--seconds|sleep) \d+", r"\1 8", block)
        for pi in pis.values() if where == "both" else [pis[where]]:
            printed.append(pi.run(script, "pi"))
            print(script, printed[-1], sep="\n")
    return printed


def pin_the_split(head):
    wait_for(
        lambda: [p["node"] for p in status(head)["peers"] if p["usable"]] == ["pi2"], timeout_s=600
    )
    head.run(readme_block("mosquitto_pub"), "pi")
    wait_for(lambda: status(head)["overrides"], what="the pin")

    def is_in_force():
        # The plan before it may also have had that split, on one of several routes.
        plan = status(head)["plan"]
        return plan["split"] == 3 and len(plan["routes"]) == 1

    wait_for(is_in_force, what="the pinned split")


def h264(pictures, container_format):
    """A video with 25 frames to the second."""
    file = io.BytesIO()
    with av.open(file, "w", container_format) as container:
        stream = container.add_stream("libx264", rate=25, options={"g": "10", "crf": "18"})
        stream.width, stream.height = 480, 320
        for path in pictures:
            with Image.open(path) as picture:
                container.mux(stream.encode(av.VideoFrame.from_image(picture.convert("RGB"))))
        container.mux(stream.encode())
    return file.getvalue()


def results_through_both(head, peer, uri, count):
    """Results from the broker, while each frame passes through both nodes."""
    edits = f"s|^  uri: .*|  uri: {uri}|; s|loop: false|loop: true|"
    head.run(f"sed -i '{edits}' /etc/placerd/config.yaml")
    head.run("systemctl restart placerd")
    pin_the_split(head)
    [route] = status(head)["plan"]["routes"]
    assert [stage["node"] for stage in route["stages"]] == ["pi1", "pi2"]

    computed = status(peer)["frames"]["computed_here"]
    login = '-u placerd -P "$(cat /etc/placerd/mqtt.password)"'
    lines = head.run(f"mosquitto_sub {login} -t placerd/default/pi1/result -C {count} -W 300")
    wait_for(lambda: status(peer)["frames"]["computed_here"] >= computed + count)
    return [json.loads(line) for line in lines.splitlines()]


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

        *_, ondemand, placerd = follow(GUIDE, pis)
        for figures in (ondemand, placerd):
            assert float(re.search(r"([\d.]+) frames/s", figures)[1]) > 0
        assert "pi2: from 35 °C" in placerd

        pin_the_split(pi1)
        assert "Traceback" not in pi1.journal() + pi2.journal()


def test_on_debian_13_a_video_and_a_camera_give_the_right_classes_across_two_nodes(tmp_path):
    cat, coffee = resnet.cat_picture(), resnet.coffee_picture()
    with blank_pi(tmp_path, "pi1", "trixie") as pi1, blank_pi(tmp_path, "pi2", "trixie") as pi2:
        pis = {"pi1": pi1, "pi2": pi2}
        connect(pis)
        for pi in pis.values():
            copy_source(pi, "/home/pi/placerd")
        pi1.path("/home/pi/model.onnx").write_bytes(resnet.pretrained_resnet18().read_bytes())
        assert pi1.run("python3 --version").startswith("Python 3.13")

        pi1.run("cd placerd\n" + readme_block("install.sh"), "pi")
        follow(GUIDE.partition("## Measure")[0], pis)
        assert "pictures, H.264 video" in pi1.run("placerd doctor")

        pi1.path("/srv/clip.mp4").write_bytes(h264([cat] * 10 + [coffee] * 10, "mp4"))
        results = results_through_both(pi1, pi2, "/srv/clip.mp4", 40)
        seen = {(round(25 * each["position_s"]), each["result"][0]["class"]) for each in results}
        assert seen == set(enumerate([resnet.CAT_CLASS] * 10 + [resnet.COFFEE_CLASS] * 10))

        video = h264([coffee] * 500, "mpegts")
        with pi1.network():
            camera = RtspCamera(video=video)
        with camera:
            results = results_through_both(pi1, pi2, f"rtsp://127.0.0.1:{camera.port}/door", 20)
        assert [each["result"][0]["class"] for each in results] == [resnet.COFFEE_CLASS] * 20
        assert "Traceback" not in pi1.journal() + pi2.journal()
