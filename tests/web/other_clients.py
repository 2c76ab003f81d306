"""Asks a node through other people's clients, and checks each answer against the model's file.

    python other_clients.py CLIENT HOST:PORT NAME MODEL.onnx PHOTOGRAPH...

This runs in the clients' own environment, without placerd.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np


def ultralytics_at(model, **options):
    os.environ.update(
        YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=tempfile.gettempdir()
    )
    from ultralytics import YOLO

    return YOLO(model, **options)


def tritonclient(address, name, model, _photographs):
    import onnxruntime
    import tritonclient.http as triton
    from tritonclient.utils import InferenceServerException

    client = triton.InferenceServerClient(address, concurrency=4)
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready(name, "1")
    assert not client.is_model_ready("absent")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    (taken,) = client.get_model_metadata(name)["inputs"]
    session = onnxruntime.InferenceSession(model)
    names = [output.name for output in session.get_outputs()]

    def inputs(array, binary=True):
        tensor = triton.InferInput(taken["name"], list(array.shape), taken["datatype"])
        return [tensor.set_data_from_numpy(array, binary_data=binary)]

    def check(result, array):
        for output, wanted in zip(names, session.run(names, {taken["name"]: array}), strict=True):
            np.testing.assert_allclose(
                result.as_numpy(output), wanted, atol=1e-4 * abs(wanted).max()
            )

    frames = np.random.default_rng(0).random((4, *taken["shape"]), np.float32)
    as_json = [triton.InferRequestedOutput(output, binary_data=False) for output in names]
    check(client.infer(name, inputs(frames[0])), frames[0])
    check(client.infer(name, inputs(frames[1], binary=False), outputs=as_json), frames[1])
    for packing in ("gzip", "deflate"):
        both = {f"{way}_compression_algorithm": packing for way in ("request", "response")}
        check(client.infer(name, inputs(frames[2]), **both), frames[2])
    pending = [client.async_infer(name, inputs(frame)) for frame in frames]
    for request, frame in zip(pending, frames, strict=True):
        check(request.get_result(), frame)
    client.infer(name, inputs(np.full_like(frames[0], np.nan)))
    try:
        client.infer(name, inputs(frames[0][:, :2]))
    except InferenceServerException as error:
        print(f"refused: {error}")


def ultralytics(address, name, model, photographs):
    direct = ultralytics_at(model)
    remote = ultralytics_at(f"http://{address}/{name}", task=direct.task)
    for photograph in photographs:
        (wanted,), (got,) = direct(photograph), remote(photograph)
        assert got.names == wanted.names
        parts = [
            p for p in ("boxes", "keypoints", "obb", "probs") if getattr(wanted, p) is not None
        ]
        for part in parts:
            assert len(getattr(wanted, part).data)
            np.testing.assert_allclose(
                getattr(got, part).data, getattr(wanted, part).data, atol=0.05
            )
        if wanted.masks is not None:
            assert (got.masks.data != wanted.masks.data).float().mean() < 1e-4
        print(f"agreed: {', '.join(parts)}")


def deepstack(address, name, model, photographs):
    from deepstack.core import DeepstackObject
    from PIL import Image

    host, port = address.split(":")
    direct, key = ultralytics_at(model), os.environ["API_KEY"]
    client = DeepstackObject(host, int(port), key, 60, min_confidence=0.3, custom_model=name)
    for photograph in photographs:
        # As a PNG, since placerd decodes a large JPEG at a smaller size than Ultralytics does.
        with tempfile.NamedTemporaryFile(suffix=".png") as file:
            Image.open(photograph).save(file.name, compress_level=1)
            (wanted,) = direct(file.name, conf=0.3, iou=0.45)
            got = client.detect(Path(file.name).read_bytes())
        rows = sorted(wanted.boxes.data.tolist(), key=lambda row: -row[4])
        assert len(got) == len(rows) > 0
        for *box, score, number in rows:
            assert any(
                found["label"] == wanted.names[number]
                and abs(found["confidence"] - score) < 0.01
                and np.allclose(
                    [found[k] for k in ("x_min", "y_min", "x_max", "y_max")], box, atol=2
                )
                for found in got
            )
        print(f"agreed: {len(got)} objects")


if __name__ == "__main__":
    client, address, name, model, *photographs = sys.argv[1:]
    globals()[client](address, name, model, photographs)
