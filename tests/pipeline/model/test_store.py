import errno
import hashlib
import os
import struct
import tempfile
import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.model.errors import ModelDamagedError, ModelError
from placerd.pipeline.model.graph_walk import nested
from placerd.pipeline.model.store import ModelStore
from tests.support import models
from tests.support.models import Builder, floats, random_frame, tiny_cnn

ROOMY = 1 << 30


@pytest.fixture
def path(tmp_path):
    return tiny_cnn(tmp_path / "model.onnx")


@pytest.fixture
def head(tmp_path):
    return ModelStore(tmp_path / "head", ROOMY)


@pytest.fixture
def peer(tmp_path):
    return ModelStore(tmp_path / "peer", ROOMY)


def chunks_of(store, model_id):
    content = bytes(store.open(model_id).package.file.content)
    return len(content), iter([content[:1000], content[1000:]])


def send(sender, receiver, path):
    model_id = sender.add(path)
    receiver.receive(model_id, *chunks_of(sender, model_id))
    return model_id


def receive_bytes(store, content):
    model_id = hashlib.sha256(content).hexdigest()
    store.receive(model_id, len(content), [content])
    return model_id


def assert_runs_like(graph, path):
    outputs = StageSession(graph, (0, graph.block_count)).run(random_frame())
    models.assert_same_outputs(outputs, models.whole_model(path)(random_frame()))


def with_external_weights(path, **options):
    external = path.parent / "external" / "model.onnx"
    external.parent.mkdir()
    onnx.save(onnx.load(path), external, save_as_external_data=True, size_threshold=0, **options)
    return external


def repackaged(store, model_id, change):
    """The package as a faulty head might send it."""
    content = b"".join(chunks_of(store, model_id)[1])
    magic, version, table_bytes, graph_bytes = struct.unpack_from("<8sIII", content)
    table, graph_end = content[20 : 20 + table_bytes], 20 + table_bytes + graph_bytes
    model = onnx.ModelProto.FromString(content[20 + table_bytes : graph_end])
    change(model)
    front = struct.pack("<8sIII", magic, version, table_bytes, model.ByteSize())
    front += table + model.SerializeToString()
    return front + bytes(-len(front) % 64) + content[graph_end + -graph_end % 64 :]


def test_a_peer_runs_the_model_that_it_was_sent_and_still_has_it_after_a_restart(
    head, peer, path, tmp_path
):
    model_id = send(head, peer, path)
    restarted = ModelStore(tmp_path / "peer", ROOMY)
    assert restarted.has(model_id)
    assert restarted.open(model_id).package.cuts == head.open(model_id).package.cuts
    assert_runs_like(restarted.open(model_id), path)


def test_the_id_follows_the_content_and_not_the_name(head, path, tmp_path):
    assert head.add(path) == head.add(tiny_cnn(tmp_path / "renamed.onnx"))
    assert head.add(path) != head.add(tiny_cnn(tmp_path / "retrained.onnx", seed=1))


def test_a_restart_does_not_write_the_model_again(head, path, tmp_path):
    head.add(path)
    (stored,) = (tmp_path / "head").iterdir()
    before = stored.stat()
    ModelStore(tmp_path / "head", ROOMY).add(path)
    assert (stored.stat().st_ino, stored.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_the_users_file_may_be_overwritten_while_the_model_runs(head, path, tmp_path):
    graph = head.open(head.add(path))
    path.write_bytes(b"")
    assert_runs_like(graph, tiny_cnn(tmp_path / "original.onnx"))


@pytest.mark.parametrize("one_file", [True, False])
def test_external_weights_travel_with_the_model(head, peer, path, one_file):
    external = with_external_weights(path, all_tensors_to_one_file=one_file)
    assert_runs_like(peer.open(send(head, peer, external)), path)


def test_external_weights_inside_a_branch_travel_too(head, peer, tmp_path):
    path = models.tiny_branching(tmp_path / "model.onnx")
    graph = peer.open(send(head, peer, with_external_weights(path)))
    frame = {"input": np.ones((1, 32), np.float32)}
    models.assert_splits_everywhere(graph, [frame], models.whole_model(path))


def test_missing_or_short_external_weights_are_named(head, path):
    external = with_external_weights(path, location="weights.bin")
    os.truncate(external.with_name("weights.bin"), 5000)
    with pytest.raises(ModelError, match=r"'weights\.bin' is cut short"):
        head.add(external)
    external.with_name("weights.bin").unlink()
    with pytest.raises(ModelError, match=r"'weights\.bin' must lie beside it"):
        head.add(external)


@pytest.mark.parametrize("location", ["../private.bin", "{folder}/private.bin"])
def test_a_users_model_cannot_take_its_weights_from_outside_its_folder(head, path, location):
    external = with_external_weights(path, location="weights.bin")
    external.with_name("weights.bin").rename(path.with_name("private.bin"))
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.format(folder=path.parent)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        head.add(external)


def test_importing_does_not_hold_the_weights_in_memory(head, tmp_path):
    path = tiny_cnn(tmp_path / "wide.onnx", channels=384)
    tracemalloc.start()
    try:
        graph = head.open(head.add(path))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(peak_bytes, graph.package.model.ByteSize()) < path.stat().st_size / 10


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "not an ONNX model"),
        (b"PK\3\4 a PyTorch checkpoint", "placerd export"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
    ],
)
def test_a_file_that_is_no_model_gets_advice(head, path, content, complaint):
    path.write_bytes(content)
    with pytest.raises(ModelError, match=complaint):
        head.add(path)


def test_a_missing_file_and_a_folder_are_named(head, tmp_path):
    with pytest.raises(ModelError, match=r"absent\.onnx: No such file"):
        head.add(tmp_path / "absent.onnx")
    with pytest.raises(ModelError, match="Is a directory"):
        head.add(tmp_path)


def test_an_output_that_is_not_an_array_is_named(head, path):
    b = Builder()
    b.Cast("input", to=TensorProto.STRING, name="label")
    label = helper.make_tensor_value_info("label", TensorProto.STRING, [1])
    with pytest.raises(ModelError, match="output 'label' is not an array of plain numbers"):
        head.add(b.save(path, [floats("input", [1])], [label]))


@given(st.lists(st.tuples(st.integers(0, 1200), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_model_file_is_refused_or_used_but_never_crashes(tmp_path_factory, damage):
    path = tiny_cnn(tmp_path_factory.mktemp("damaged") / "model.onnx", channels=2, size=4)
    content = bytearray(path.read_bytes())
    for position, byte in damage:
        content[position % len(content)] = byte
    path.write_bytes(content)
    try:
        graph = models.open_graph(path)
        assert graph.memory_bytes((0, graph.block_count)) >= 0
        StageSession(graph, (0, graph.block_count)).run(random_frame(size=4))
    except ModelError:
        pass


@pytest.mark.parametrize(
    "spoil",
    [lambda c: c[:-1], lambda c: c + b"!", lambda c: c[:-1] + b"!"],
    ids=["short", "long", "changed"],
)
def test_a_transfer_that_does_not_match_its_id_leaves_nothing(head, peer, path, tmp_path, spoil):
    model_id = head.add(path)
    size, chunks = chunks_of(head, model_id)
    with pytest.raises(ModelError, match="does not match"):
        peer.receive(model_id, size, [spoil(b"".join(chunks))])
    assert not list((tmp_path / "peer").iterdir())


def test_an_id_cannot_be_a_path(peer):
    assert not peer.has("../model")
    with pytest.raises(ModelError, match="not a model id"):
        peer.receive("../model", 1, [b"!"])


def point_a_weight_outside(model):
    weight = next(tensor for tensor in model.graph.initializer if tensor.external_data)
    weight.external_data.add(key="location", value="../model.onnx")


def hide_a_reference_in_a_node(model):
    weight = next(tensor for tensor in nested(model, TensorProto) if tensor.external_data)
    branch = helper.make_graph([helper.make_node("Constant", [], ["x"], value=weight)], "", [], [])
    model.graph.node.append(helper.make_node("If", ["c"], ["y"], then_branch=branch))


def name_a_compiled_file(model):
    model.graph.node.append(helper.make_node("EPContext", [], ["y"], ep_cache_context="a.bin"))


@pytest.mark.parametrize(
    "change", [point_a_weight_outside, hide_a_reference_in_a_node, name_a_compiled_file]
)
def test_a_received_model_cannot_name_a_file(head, peer, path, change):
    model_id = head.add(path)
    assert receive_bytes(peer, repackaged(head, model_id, lambda model: None)) == model_id
    with pytest.raises(ModelError, match=r"names a file|compiled for one accelerator"):
        peer.open(receive_bytes(peer, repackaged(head, model_id, change)))


def test_a_package_in_another_format_is_refused(head, peer, path):
    content = bytearray(b"".join(chunks_of(head, head.add(path))[1]))
    content[8] = 2
    with pytest.raises(ModelError, match="not in format 1"):
        peer.open(receive_bytes(peer, content))


def test_a_damaged_copy_is_noticed_and_replaced(head, path, tmp_path):
    model_id = head.add(path)
    (stored,) = (tmp_path / "head").iterdir()
    stored.write_bytes(stored.read_bytes()[:-500] + bytes(500))
    assert not head.has(model_id)
    assert_runs_like(head.open(head.add(path)), path)


def test_the_least_recently_used_model_goes_first_and_the_own_one_never(head, path, tmp_path):
    size = chunks_of(head, head.add(path))[0]
    store = ModelStore(tmp_path / "small", 3 * size)
    own = store.add(path)
    first, second = (send(head, store, tiny_cnn(tmp_path / "a.onnx", seed=seed)) for seed in (1, 2))
    dropped_while_open = store.open(second)
    for age, model_id in enumerate([own, first, second]):
        os.utime(tmp_path / "small" / f"{model_id}.model", (age, age))
    store.open(first)
    third = send(head, store, tiny_cnn(tmp_path / "b.onnx", seed=3))
    assert [store.has(m) for m in (own, first, second, third)] == [True, True, False, True]
    assert_runs_like(dropped_while_open, tmp_path / "a.onnx")


def test_a_new_worker_keeps_an_own_model_that_it_has_yet_to_load_again(path, tmp_path):
    earlier = ModelStore(tmp_path / "small", 100).add(path)
    path.unlink()
    store = ModelStore(tmp_path / "small", 100)
    store.own_only([earlier])
    store.add(tiny_cnn(tmp_path / "other.onnx", seed=1))
    assert store.add(path, loaded_id=earlier) == earlier


def test_the_limit_refuses_another_nodes_model_but_not_the_own(head, path, tmp_path):
    store = ModelStore(tmp_path / "small", 100)
    with pytest.raises(ModelError, match=r"pipeline\.model_cache_mb"):
        send(head, store, path)
    assert_runs_like(store.open(store.add(path)), path)


def test_a_transfer_that_a_crash_interrupted_is_cleared_away(tmp_path):
    (tmp_path / "x.partial").touch()
    ModelStore(tmp_path, ROOMY)
    assert not list(tmp_path.iterdir())


def test_a_head_with_an_unusable_folder_still_runs_and_shares_its_model(peer, path, caplog):
    head = ModelStore(path / "not a folder", ROOMY)
    model_id = send(head, peer, path)
    assert_runs_like(head.open(model_id), path)
    assert_runs_like(peer.open(model_id), path)
    assert "cannot keep models" in caplog.text


def test_with_every_disk_full_models_live_in_memory(head, peer, path, tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", no_space)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    former = send(head, peer, tiny_cnn(tmp_path / "former.onnx", seed=1))
    assert_runs_like(peer.open(send(head, peer, path)), path)
    assert head.has(former)
    assert not peer.has(former)
    assert not list((tmp_path / "peer").iterdir())


def test_a_restarted_worker_gets_the_model_that_was_loaded(head, path, tmp_path):
    model_id = head.add(path)
    tiny_cnn(path, seed=1)
    restarted = ModelStore(tmp_path / "head", ROOMY)
    assert restarted.add(path, loaded_id=model_id) == model_id
    path.unlink()
    graph = restarted.open(restarted.add(path, loaded_id=model_id))
    assert graph.name == "model"
    assert_runs_like(graph, tiny_cnn(tmp_path / "original.onnx"))


def test_another_file_never_stands_in_for_a_loaded_model_that_is_lost(head, path, tmp_path):
    model_id = head.add(path)
    (tmp_path / "head" / f"{model_id}.model").unlink()
    assert head.add(path, loaded_id=model_id) == model_id
    (tmp_path / "head" / f"{model_id}.model").unlink()
    with pytest.raises(ModelError, match="has changed since it was loaded"):
        head.add(tiny_cnn(path, seed=1), loaded_id=model_id)


@pytest.mark.parametrize("size_change", [0, -500, 500])
def test_damage_to_an_open_model_is_noticed(head, path, size_change):
    file = head.open(head.add(path)).package.file
    file.verify_unchanged()
    with file.path.open("r+b") as writing:
        writing.truncate(len(file.content) + size_change)
        writing.seek(len(file.content) // 2)
        writing.write(bytes(100))
    with pytest.raises(ModelDamagedError):
        file.verify_unchanged()


def test_damage_that_leaves_the_files_times_alone_is_noticed_in_time(head, path, monkeypatch):
    file = head.open(head.add(path)).package.file
    monkeypatch.setattr(os, "pread", lambda _descriptor, size, _offset: bytes(size))
    file.verify()
    monkeypatch.setattr("placerd.pipeline.model.store_file.TRUST_CHECKSUM_S", 0)
    with pytest.raises(ModelDamagedError):
        file.verify()


def test_an_open_model_does_not_mind_another_file_in_its_place(head, path, tmp_path):
    graph = head.open(head.add(path))
    stored = graph.package.file.path
    (tmp_path / "other").write_bytes(bytes(stored.stat().st_size))
    (tmp_path / "other").replace(stored)
    assert_runs_like(graph, path)
