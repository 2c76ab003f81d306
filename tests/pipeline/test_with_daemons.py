"""The pipeline as a user meets it: behind real daemons and a real broker."""

from PIL import Image

from tests.support.broker import Listener
from tests.support.cluster import Cluster
from tests.support.models import tiny_cnn
from tests.support.waiting import wait_for


def test_a_folder_of_odd_pictures_gives_one_result_each_on_the_result_topic(tmp_path):
    folder, labels = tmp_path / "pictures", tmp_path / "labels.txt"
    folder.mkdir()
    labels.write_text("\r\n".join(f"Käfer {number}" for number in range(10)), "utf-16")
    shapes = {
        "1 dot.png": ("RGB", (1, 1)),
        "2 thread.png": ("LA", (1, 5000)),
        "3 strip.JPG": ("CMYK", (5000, 1)),
        "4 deep.png": ("I;16", (40, 30)),
        "5 float.tif": ("F", (40, 30)),
        "6 é #+.gif": ("P", (40, 30)),
    }
    for name, (mode, size) in shapes.items():
        Image.new(mode, size).save(folder / name)
    damaged = {"7 empty.jpg": b"", "10 cut.jpg": (folder / "3 strip.JPG").read_bytes()[:-200]}
    for name, content in damaged.items():
        (folder / name).write_bytes(content)

    with Cluster() as cluster, Listener(cluster.broker) as mqtt:
        pipeline = {"model": tiny_cnn(tmp_path / "tiny.onnx")}
        source = {"uri": str(folder), "labels": labels, "resize": "letterbox"}
        cluster.node("a", pipeline=pipeline, source=source)
        topic = "placerd/default/a/result"
        wait_for(lambda: len(mqtt.documents(topic)) >= len(shapes | damaged), what="the results")
        results = {result["name"]: result for result in mqtt.documents(topic)}

    assert list(results) == [*shapes, *damaged]
    assert all(results[name]["result"][0]["label"].startswith("Käfer") for name in shapes)
    assert all("picture" in results[name]["error"] for name in damaged)
