"""A detector whose answers can be worked out by eye, and plain clients for a node's servers."""

import http.client
import io
import json
import socket
from typing import NamedTuple

import numpy as np
import onnx
import psutil
import zmq
from PIL import Image, ImageDraw

from tests.support.detectors import notes
from tests.support.models import Builder, floats
from tests.support.system import free_port
from tests.support.waiting import wait_for

TOKEN = "0123456789abcdef"
JSON_LENGTH = "Inference-Header-Content-Length"
FINDER_SIZE = (128, 96)
SCORES = {"red": 0.9, "blue": 0.2}


def colour_finder(path, names=("red", "blue"), size=FINDER_SIZE):
    """Gives the box around all that is red, and that around all that is blue, with `SCORES`."""
    b = Builder()
    contrasts = b.constant(np.reshape([[1, -1, -1], [-1, -1, 1]], (2, 3, 1, 1)))
    vivid = b.Relu(b.Conv("images", contrasts, b.constant([-0.3, -0.3])))
    same = b.constant(1000 * np.eye(2).reshape(2, 2, 1, 1))
    mask = b.Clip(b.Conv(vivid, same), b.constant(0), b.constant(1))

    def edges(across, length):
        line = b.ReduceMax(mask, axes=[across], keepdims=0)
        steps = np.arange(1, length + 1)
        last, first = (
            b.ReduceMax(b.Mul(line, b.constant(s)), axes=[2]) for s in (steps, steps[::-1])
        )
        return b.Sub(b.constant(length), first), last

    (left, right), (top, bottom) = edges(2, size[0]), edges(3, size[1])
    rest = b.constant([[[SCORES["red"], 0], [SCORES["blue"], 1]]])
    is_there = b.Sign(right)
    b.Mul(b.Concat(left, top, right, bottom, rest, axis=2), is_there, name="output0")
    b.save(path, [floats("images", [1, 3, size[1], size[0]])], [floats("output0", [1, 2, 6])])
    metadata = notes(names=dict(enumerate(names)), imgsz=list(size[::-1]), end2end=True)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


def scene(size=(512, 256), *, red=(40, 60, 200, 220), blue=(300, 20, 480, 140)):
    picture = Image.new("RGB", size, (200, 200, 200))
    for colour, box in (("red", red), ("blue", blue)):
        if box:
            ImageDraw.Draw(picture).rectangle((*box[:2], box[2] - 1, box[3] - 1), colour)
    return picture


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def address():
    return f"127.0.0.1:{free_port()}"


def server_process(daemon, module="placerd.web.server"):
    def find():
        children = psutil.Process(daemon.process.pid).children()
        return next((child for child in children if module in _command(child)), None)

    return wait_for(find, what=module)


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body[: int(self.headers.get(JSON_LENGTH, len(self.body)))])

    @property
    def error(self):
        return self.json["error"]

    @property
    def outputs(self):
        assert self.status == 200, self.body
        binary = io.BytesIO(self.body[int(self.headers.get(JSON_LENGTH, len(self.body))) :])
        outputs = {}
        for output in self.json["outputs"]:
            dtype = output["datatype"].replace("FP", "float").lower()
            if "data" in output:
                flat = np.array(output["data"], dtype)
            else:
                flat = np.frombuffer(binary.read(output["parameters"]["binary_data_size"]), dtype)
            outputs[output["name"]] = flat.reshape(output["shape"])
        assert not binary.read()
        return outputs


def tensor_request(inputs, *, binary=True, **fields):
    """The body and the headers."""
    described = []
    for name, array in inputs.items():
        datatype = array.dtype.name.replace("float", "FP").upper()
        size = {"parameters": {"binary_data_size": array.nbytes}}
        data = size if binary else {"data": array.ravel().tolist()}
        described.append({"name": name, "datatype": datatype, "shape": array.shape, **data})
    fields = {"parameters": {"binary_data_output": binary}} | fields
    text = json.dumps({"inputs": described, **fields}).encode()
    if not binary:
        return text, {}
    return b"".join([text, *inputs.values()]), {JSON_LENGTH: str(len(text))}


def form_request(**fields):
    parts = [
        b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
        % (name.encode(), value if isinstance(value, bytes) else str(value).encode())
        for name, value in fields.items()
    ]
    return b"".join([*parts, b"--edge--\r\n"]), {
        "Content-Type": "multipart/form-data; boundary=edge"
    }


class Http:
    """Each request has a connection of its own. `headers` go with all of them."""

    def __init__(self, listen, headers=None):
        self.host, self.port = "127.0.0.1", int(listen.rpartition(":")[2])
        self.headers = headers or {}

    def sending(self, **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return Http(f":{self.port}", self.headers | named)

    def with_token(self, token=TOKEN):
        return self.sending(Authorization=f"Bearer {token}")

    def ask(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection(self.host, self.port, timeout=120)
        try:
            method = "GET" if body is None else "POST"
            connection.request(method, path, body, self.headers | (headers or {}))
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())
        finally:
            connection.close()

    def infer(self, model, inputs, **fields):
        return self.ask(f"/v2/models/{model}/infer", *tensor_request(inputs, **fields))

    def detect(self, route="detection", **fields):
        return self.ask(f"/v1/vision/{route}", *form_request(**fields))

    def begin(self, path, length, headers=None):
        """A socket on which a request has been sent, up to its body."""
        lines = self.headers | {"Host": "localhost", "Content-Length": length} | (headers or {})
        head = "".join(f"{name}: {value}\r\n" for name, value in lines.items())
        connection = socket.create_connection((self.host, self.port), timeout=120)
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode())
        return connection

    def wait(self, path="/v2/health/ready"):
        def answers():
            try:
                return self.ask(path).status == 200
            except OSError:
                return False

        wait_for(answers, what=path, period_s=0.05, timeout_s=120)
        return self


def reply_on(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return Reply(reply.status, reply.headers, reply.read())


class FrigateDetector:
    """Behaves as Frigate's `zmq` detector does. After a timeout it connects and greets anew."""

    def __init__(self, listen, *, timeout_ms=30_000):
        self._listen, self.timeout_ms = listen, timeout_ms
        self._connect()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def exchange(self, header, *body, timeout_ms=30_000):
        self._socket.send_multipart([json.dumps(header).encode(), *body])
        if not self._socket.poll(timeout_ms):
            return None
        (reply,) = self._socket.recv_multipart()
        return reply

    def detect(self, frame):
        """20 rows of 6, or None if there was no answer in time."""
        header = {"shape": frame.shape, "dtype": frame.dtype.name, "model_type": "ssd"}
        if reply := self.exchange(header, frame.tobytes(), timeout_ms=self.timeout_ms):
            return np.frombuffer(reply, np.float32).reshape(20, 6)
        self._socket.close()
        self._connect()
        return None

    def _connect(self):
        self._socket = zmq.Context.instance().socket(zmq.REQ)
        self._socket.linger = 0
        self._socket.connect(f"tcp://{self._listen}")
        greeting = self.exchange({"model_request": True, "model_name": "any.tflite"})
        assert json.loads(greeting) == {"model_available": True, "model_loaded": True}
