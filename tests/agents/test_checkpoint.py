import os
import pickle

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from placerd.agents import checkpoint as checkpoints
from placerd.agents.checkpoint import (
    SHIPPED_WEIGHTS,
    Checkpoint,
    CheckpointError,
    decode,
    encode,
    read_checkpoint,
    write_checkpoint,
)
from placerd.core.errors import PlacerdError


def untrained():
    return Checkpoint.untrained(np.random.default_rng(0))


def test_a_checkpoint_survives_the_disk(tmp_path):
    path = tmp_path / "new folder" / "copy.safetensors"

    write_checkpoint(read_checkpoint(SHIPPED_WEIGHTS), path)

    assert path.read_bytes() == SHIPPED_WEIGHTS.read_bytes()
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_descriptor):
        raise OSError("No space left on device")

    path = tmp_path / "dqn.safetensors"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(OSError, match="No space"):
        write_checkpoint(untrained(), path)

    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@given(st.floats(0, 1, exclude_max=True))
def test_a_file_cut_short_is_refused(share):
    content = encode(untrained())

    with pytest.raises(CheckpointError, match="cut short"):
        decode(content[: int(share * len(content))])


@given(st.integers(1, 10_000), st.integers(0, 7))
def test_a_flipped_bit_in_the_weights_is_noticed(from_end, bit):
    content = bytearray(encode(untrained()))
    content[-from_end] ^= 1 << bit

    with pytest.raises(CheckpointError, match="checksum"):
        decode(bytes(content))


@pytest.mark.parametrize(
    "content",
    [b"", b"text\r\n", pickle.dumps({"weights": 1}), safetensors.numpy.save({"x": np.zeros(3)})],
    ids=["empty", "text", "pickle", "another model"],
)
def test_another_kind_of_file_is_refused_by_name(tmp_path, content):
    path = tmp_path / "mine.safetensors"
    path.write_bytes(content)

    with pytest.raises(CheckpointError, match=r"mine\.safetensors: .*not a placerd checkpoint"):
        read_checkpoint(path)


def test_weights_for_other_features_are_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FEATURES_VERSION", 99)
        content = encode(untrained())

    with pytest.raises(CheckpointError, match="features 99"):
        decode(content)


def test_weights_that_diverged_are_refused():
    diverged = untrained()
    diverged.network.weights["head.bias"][0] = np.nan

    with pytest.raises(CheckpointError, match="not finite"):
        decode(encode(diverged))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(PlacerdError, match=r"gone\.safetensors: No such file"):
        read_checkpoint(tmp_path / "gone.safetensors")
