"""The parsers of the Open Inference Protocol and of Frigate's detector."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from placerd.web import frigate_messages, oip_messages
from placerd.web.errors import RequestError, TooLargeError
from placerd.web.oip_messages import DATATYPES, Wanted, read_request, write_reply
from placerd.web.picture_reader import DetectedObject
from tests.support.serving import JSON_LENGTH, Reply, tensor_request

ARRAYS = arrays.arrays(
    st.sampled_from(list(DATATYPES)), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=8,
)


def read(body, headers=None):
    return read_request(bytearray(body), int((headers or {}).get(JSON_LENGTH, len(body))))


def read_one(**fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]} | fields
    return read(json.dumps({"inputs": [tensor]}).encode())[0]["x"]


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


@given(st.dictionaries(st.sampled_from("abc"), ARRAYS), st.booleans())
def test_any_tensors_are_read_as_they_were_sent(tensors, binary):
    inputs, wanted = read(*tensor_request(tensors, binary=binary))
    assert_same(inputs, tensors)
    text, buffers = write_reply("m", inputs, wanted)
    assert_same(Reply(200, {JSON_LENGTH: len(text)}, b"".join([text, *buffers])).outputs, tensors)


@pytest.mark.parametrize("indent", [None, 1])
def test_nested_data_are_read_whole_across_pieces(monkeypatch, indent):
    monkeypatch.setattr(oip_messages, "PIECE_BYTES", 7)
    monkeypatch.setattr(oip_messages, "PIECE_VALUES", 5)
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    array[1, :, 1] = np.nan, np.inf, -np.inf
    tensor = {"name": "x", "datatype": "FP32", "shape": array.shape, "data": array.tolist()}
    inputs, wanted = read(json.dumps({"inputs": [tensor]}, indent=indent).encode())
    assert_same(inputs, {"x": array})
    assert_same(Reply(200, {}, write_reply("m", inputs, wanted)[0]).outputs, inputs)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"data": [1, 2, 3]}, "too few"),
        ({"data": [1, 2, 3, 4, 5]}, "too many"),
        ({"data": [[1], [2], [3], [4]]}, "no list of shape"),
        ({"data": [1, 2, 3, "4"]}, "data of the input 'x'"),
        ({"data": [1, 2, 3, None]}, "null"),
        ({"data": [1, 2, 3, 1e39]}, "does not fit"),
        ({"data": [1, 2, 3, 256], "datatype": "UINT8"}, "does not fit"),
        ({"data": [1, 2, 3, -1], "datatype": "UINT8"}, "does not fit"),
        ({"data": [1, 2, 3, 4.5], "datatype": "INT32"}, "float"),
        ({"datatype": "BYTES"}, "use one of"),
        ({"shape": [-1, 4]}, "shape of the input 'x'"),
        ({"shape": [1 << 30, 1 << 30]}, "too few"),
        ({"parameters": {"binary_data_size": 16}}, "either"),
        ({"parameters": {"shared_memory_region": "r"}}, "not supported"),
        ({"name": "__picture__"}, "reserved"),
    ],
)
def test_a_bad_tensor_is_refused_with_its_cause(fields, cause):
    with pytest.raises(RequestError, match=cause):
        read_one(**fields)


def test_binary_data_must_match_their_header():
    body, headers = tensor_request({"x": np.float32([1, 2])})
    for damaged, cause in ((body[:-1], "7 are left"), (body + b"!", "belong to no input")):
        with pytest.raises(RequestError, match=cause):
            read(damaged, headers)
    with pytest.raises(RequestError, match="more than the length"):
        read(body, {JSON_LENGTH: 10_000})


def test_short_numbers_cannot_make_huge_tensors(monkeypatch):
    monkeypatch.setattr(oip_messages, "MAX_TENSOR_BYTES", 31)
    with pytest.raises(TooLargeError):
        read_one(datatype="FP64")


def test_a_reply_has_the_outputs_asked_for_each_in_its_own_form():
    outputs = {"a": np.float32([1]), "b": np.int8([2]), "c": np.int8([3])}
    asked = [{"name": "c", "parameters": {"binary_data": True}}, {"name": "a"}]
    text, buffers = write_reply(
        "m", outputs, read(*tensor_request({}, binary=False, outputs=asked))[1]
    )
    assert [(o["name"], o.get("data")) for o in json.loads(text)["outputs"]] == [
        ("c", None),
        ("a", [1]),
    ]
    assert b"".join(buffers) == b"\3"
    with pytest.raises(RequestError, match="no output 'd', only a, b, c"):
        write_reply("m", outputs, Wanted(None, {"d": True}, False))


@given(st.dictionaries(st.sampled_from(["name", "datatype", "shape", "data", "parameters"]), JSON))
def test_any_json_gives_a_tensor_or_a_refusal(fields):
    with contextlib.suppress(RequestError):
        assert list(read_one(**fields | {"name": "x"}).shape) == fields.get("shape", [2, 2])


@given(ARRAYS, st.booleans(), st.data())
def test_any_damage_gives_tensors_or_a_refusal(array, binary, data):
    body, headers = tensor_request({"x": array}, binary=binary)
    start = data.draw(st.integers(0, len(body)))
    damage = data.draw(
        st.binary(max_size=3) | st.sampled_from([b"[", b"]", b",", b"NaN", b"9" * 30])
    )
    with contextlib.suppress(RequestError):
        inputs, _ = read(
            body[:start] + damage + body[start + data.draw(st.integers(0, 3)) :], headers
        )
        assert all(isinstance(tensor, np.ndarray) for tensor in inputs.values())


@given(
    st.binary(max_size=20)
    | st.fixed_dictionaries(
        {"shape": st.lists(st.integers(-1, 3), max_size=5) | JSON, "dtype": st.just("uint8") | JSON}
    ).map(lambda header: json.dumps(header).encode()),
    st.integers(0, 27),
)
def test_any_message_from_frigate_gives_a_picture_or_a_refusal(header, body_bytes):
    with contextlib.suppress(frigate_messages.MisfitError):
        pixels = frigate_messages.read_pixels(
            frigate_messages.read_header(header), bytes(body_bytes)
        )
        assert (pixels.shape[2], pixels.size) == (3, body_bytes)


def test_frigate_gets_the_first_twenty_objects():
    objects = [DetectedObject(n, "", 1 - n / 100, (10, 20, 30, 60)) for n in range(25)]
    rows = np.frombuffer(frigate_messages.write_detections(objects, (100, 50)), "<f4").reshape(
        20, 6
    )
    assert rows[19] == pytest.approx([19, 0.81, 0.4, 0.1, 1, 0.3])
