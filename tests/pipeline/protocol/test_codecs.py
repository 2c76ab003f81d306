import struct
import tracemalloc

import msgspec
import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from placerd.core.plan import CODECS_BY_PRECISION
from placerd.pipeline.protocol.codecs import DTYPES, FORMAT_VERSION, CodecError, decode, encode

CODECS = CODECS_BY_PRECISION["int8"]
LOSSY = CODECS[2:]
LIMIT = 1 << 20

any_shape = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9)
any_tensors = st.dictionaries(
    st.text(max_size=5), hnp.arrays(st.sampled_from(sorted(DTYPES)), any_shape), max_size=3
)


def wire(tensors, codec):
    return b"".join(encode(tensors, codec))


def round_trip(array, codec):
    return decode(wire({"x": array}, codec), LIMIT)["x"]


def activations(shape=(1, 8, 16, 16)):
    return np.random.default_rng(0).normal(size=shape).clip(min=0).astype(np.float32)


def forged(entry, payload):
    table = msgspec.msgpack.encode([[*entry, len(payload)]])
    head = struct.pack("<II", FORMAT_VERSION, len(table)) + table
    return b"".join(part + bytes(-len(part) % 16) for part in (head, payload))


@given(any_tensors, st.sampled_from(CODECS))
def test_names_order_types_and_shapes_survive_and_so_does_all_that_must_be_exact(tensors, codec):
    decoded = decode(wire(tensors, codec), LIMIT)
    assert list(decoded) == list(tensors)
    for name, array in tensors.items():
        assert (decoded[name].dtype, decoded[name].shape) == (array.dtype, array.shape)
        if codec not in LOSSY or array.dtype.kind != "f":
            assert decoded[name].tobytes() == array.tobytes()


@given(
    hnp.arrays(st.sampled_from(["float16", "float32", "float64"]), (2, 3, 8, 8)),
    st.sampled_from(LOSSY),
)
def test_lossy_codecs_keep_nan_and_infinity_and_stay_close_to_any_numbers(array, codec):
    decoded = round_trip(array, codec)
    finite = np.isfinite(array)
    np.testing.assert_array_equal(decoded[~finite], array[~finite])
    wanted = array[finite].astype(np.float64)
    margin = np.abs(wanted).max(initial=0) / (200 if "int8" in codec else 2000)
    assert (np.abs(decoded[finite] - wanted) <= margin).all()


@pytest.mark.parametrize(("shape", "axis"), [((2, 8, 16, 16), 1), ((1, 64, 8), 2)])
def test_int8_scales_each_channel_by_itself_and_keeps_zero_exact(shape, axis):
    scales = np.logspace(-3, 3, 8, dtype=np.float32).reshape([-1] + [1] * (len(shape) - axis - 1))
    array = activations(shape) * scales
    decoded = round_trip(array, "int8")
    assert 0 < (np.abs(decoded - array) / scales).max() < 4 / 255 / 2 * 1.01
    assert not decoded[array == 0].any()


@pytest.mark.parametrize("codec", LOSSY)
@pytest.mark.parametrize(
    "array",
    [np.where(activations() > 0, 0, np.float32(-3e38)), activations() * 1e-9, activations((10, 4))],
    ids=["attention mask", "tiny values", "few values"],
)
def test_a_tensor_that_rounding_would_ruin_travels_exactly(array, codec):
    np.testing.assert_array_equal(round_trip(array, codec), array)


def test_each_codec_is_smaller_than_its_plainer_kin():
    size = {codec: len(wire({"x": activations()}, codec)) for codec in CODECS}
    assert size["raw"] > 1.9 * size["float16"] > 1.9 * 1.8 * size["int8"]
    assert size["zstd"] < 0.75 * size["raw"]
    assert size["float16_zstd"] < size["float16"]
    assert size["int8_zstd"] < size["int8"]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_activations_beat_plain_zstd_and_keep_every_bit(dtype):
    array = np.random.default_rng(0).normal(size=(1, 7, 33, 33)).clip(min=0).astype(dtype)
    array.flat[:4] = (-0.0, np.nan, -np.inf, 1e-7)
    assert round_trip(array, "zstd").tobytes() == array.tobytes()
    assert len(wire({"x": array}, "zstd")) < 0.95 * len(zstandard.compress(array.tobytes(), 1))


def test_normalised_pixels_and_zeros_compress_far_better_than_other_floats():
    pixels = np.random.default_rng(0).integers(0, 64, (3, 64, 64)).astype(np.float32) / 255 - 0.4
    assert len(wire({"x": pixels}, "zstd")) < 0.6 * pixels.nbytes
    assert len(wire({"x": np.zeros_like(pixels)}, "zstd")) < 0.01 * pixels.nbytes
    assert not round_trip(np.zeros_like(pixels), "zstd").any()


def test_compression_never_makes_a_tensor_larger():
    noise = {"x": np.random.default_rng(0).integers(0, 256, 4096, np.uint8)}
    assert wire(noise, "zstd") == wire(noise, "raw")


def test_raw_copies_nothing_in_either_direction():
    array = activations()
    assert np.shares_memory(np.asarray(max(encode({"x": array}, "raw"), key=len)), array)
    received = np.frombuffer(wire({"x": array}, "raw"), np.uint8).copy()
    assert np.shares_memory(decode(received.data, LIMIT)["x"], received)


def test_strided_big_endian_and_misaligned_arrays_come_out_plain():
    array = activations().transpose(3, 1, 2, 0).astype(">f4")
    decoded = decode(memoryview(b"?" + wire({"x": array}, "raw"))[1:], LIMIT)["x"]
    assert decoded.flags.aligned
    assert decoded.dtype.isnative
    np.testing.assert_array_equal(decoded, array)


def test_objects_are_not_sent():
    with pytest.raises(CodecError, match="'x' has the type object"):
        encode({"x": np.array([print])}, "raw")


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        (["x", "uint8", [1 << 26], "exact", "zstd"], "limit"),
        (["x", "uint8", [1 << 40] * 4, "exact", "zstd"], "limit"),
        (["x", "float64", [1 << 18], "int8", "zstd"], "limit"),
        (["x", "uint8", [16], "exact", "zstd"], "does not suit its shape"),
        (["x", "float32", [1, 1 << 23, 0, 1], "int8", "zstd"], "does not suit its shape"),
        (["x", "int32", [4], "exact", "sparse"], "only floats"),
        (["x", "float32", [4], "exact", "sparse"], "damaged"),
        (["x", "object", [2], "exact", "plain"], "type 'object'"),
        (["x", "int64", [2], "int8", "plain"], "type 'int64'"),
        (["x", "uint8", [-1], "exact", "plain"], "damaged"),
    ],
)
def test_a_frame_that_would_swell_or_mislead_is_refused_before_anything_is_allocated(
    entry, complaint
):
    frame = forged(entry, zstandard.compress(bytes(1 << 26), 1))
    tracemalloc.start()
    try:
        with pytest.raises(CodecError, match=complaint):
            decode(frame, LIMIT)
        assert tracemalloc.get_traced_memory()[1] < LIMIT
    finally:
        tracemalloc.stop()


def test_another_format_version_is_named():
    with pytest.raises(CodecError, match="format 2"):
        decode(b"\2" + wire({}, "raw")[1:], LIMIT)


@pytest.mark.parametrize("codec", CODECS)
def test_a_frame_cut_short_anywhere_is_refused(codec):
    frame = wire({"x": activations((1, 2, 16, 8))}, codec)
    for length in range(len(frame)):
        with pytest.raises(CodecError):
            decode(frame[:length], LIMIT)


@settings(max_examples=400)
@given(
    st.sampled_from(CODECS),
    st.lists(st.tuples(st.integers(0, 160), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_a_damaged_frame_is_refused_or_stays_within_the_limit(codec, damage):
    frame = bytearray(wire({"x": activations((1, 2, 16, 8)), "n": np.arange(3)}, codec))
    for position, byte in damage:
        frame[position] = byte
    try:
        decoded = decode(frame, 2048)
    except CodecError:
        return
    assert sum(array.nbytes for array in decoded.values()) <= 2048
