"""What release 0.1.0 left on a board opens whole."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.numpy

from placerd.agents.checkpoint import encode, read_checkpoint
from placerd.agents.features import FEATURE_COUNT
from placerd.agents.training.progress import EpisodeRecord
from placerd.controllers.clocks.limits import SavedLimits
from placerd.daemon.children.learner import LearningPolicy
from placerd.daemon.config.file import masked, parse_config
from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.model.store import ModelStore
from placerd.pipeline.profiling.cache import read_profile
from tests.compat.samples import FIXTURES, arrays, losses
from tests.support.models import assert_same_outputs

(CACHED_MODEL,) = FIXTURES.glob("model/*.model")
(LEARNED,) = FIXTURES.glob("checkpoints/learner/*")
TRAINED = FIXTURES / "checkpoints/dqn.safetensors"


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def assert_scores(checkpoint, name):
    scores = arrays("checkpoints/scores.npz")
    rows = scores["rows"]
    later = np.random.default_rng(0).normal(size=(len(rows), FEATURE_COUNT - rows.shape[1]))
    for each in (rows, np.hstack((rows, later.astype(np.float32)))):
        np.testing.assert_allclose(checkpoint.network.q_values(each), scores[name], atol=1e-5)


@pytest.fixture
def graph(tmp_path):
    shutil.copy(CACHED_MODEL, tmp_path)
    store = ModelStore(tmp_path, 1 << 30)
    assert store.has(CACHED_MODEL.stem)
    return store.open(CACHED_MODEL.stem)


def test_saved_limits_are_read(tmp_path):
    text = (FIXTURES / "limits/limits.json").read_text()
    this_boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    (tmp_path / "limits.json").write_text(text.replace(json.loads(text)["boot_id"], this_boot))

    limits = SavedLimits(Path("/"), tmp_path).load()

    assert {name: (each.floor_khz, each.ceiling_khz) for name, each in limits.items()} == {
        "policy0": (600_000, 1_800_000),
        "policy4": (408_000, 2_256_000),
    }


def test_a_cached_model_gives_the_same_outputs_at_each_of_its_cuts(graph):
    cuts = json.loads((FIXTURES / "model/cuts.json").read_text())
    assert as_json(graph.package.cuts) == cuts
    for split in range(1, graph.block_count):
        crossing = StageSession(graph, (0, split)).run(arrays("model/inputs.npz"))
        outputs = StageSession(graph, (split, graph.block_count)).run(crossing)
        assert_same_outputs(outputs, arrays("model/outputs.npz"))


def test_an_onnx_file_keeps_its_model_id(tmp_path):
    """Profiles and peers' caches go by the id, so with another they would be lost."""
    source = shutil.copy(FIXTURES / "model/necked.onnx.bin", tmp_path / "necked.onnx")
    assert ModelStore(tmp_path / "store", 1 << 30).add(source) == CACHED_MODEL.stem


def test_a_profile_keeps_every_figure(graph):
    path = FIXTURES / "model/profile.json"
    stored = json.loads(path.read_text())["profile"] | {"name": graph.name}
    assert losses(stored, as_json(read_profile(path, graph))) == []


@pytest.mark.parametrize(("name", "path"), [("trained", TRAINED), ("learned", LEARNED)])
def test_a_checkpoint_gives_the_same_scores(name, path):
    assert_scores(read_checkpoint(path), name)


def test_a_checkpoint_keeps_what_training_needs_to_resume():
    checkpoint = read_checkpoint(TRAINED)

    with safetensors.safe_open(TRAINED, "numpy") as file:
        header = json.loads(file.metadata()["placerd"])
    counts = (checkpoint.updates, checkpoint.steps, checkpoint.network.normaliser.count)
    assert counts == (header["updates"], header["steps"], header["normaliser_count"])
    stored = safetensors.numpy.load_file(TRAINED)
    moments = {name: array for name, array in stored.items() if name.startswith("exp_avg")}
    assert len(moments) == 12
    for name, moment in moments.items():
        kept, added = np.split(checkpoint.optimiser[name], [moment.shape[-1]], axis=-1)
        np.testing.assert_equal(kept, moment)
        assert not added.any()


def test_a_checkpoint_that_has_learned_nothing_new_is_written_as_it_was():
    assert encode(read_checkpoint(TRAINED)) == TRAINED.read_bytes()


def test_a_training_log_is_read():
    lines = TRAINED.with_suffix(".jsonl").read_text().splitlines()
    records = [msgspec.json.decode(line, type=EpisodeRecord) for line in lines]
    assert records
    assert losses([json.loads(line) for line in lines], as_json(records)) == []


@pytest.mark.parametrize(("start", "name"), [(TRAINED, LEARNED.name), (None, "dqn.safetensors")])
def test_the_learner_finds_what_it_had_learned(tmp_path, start, name):
    """With `agent.checkpoint`, its file is named after a checksum of that checkpoint."""
    shutil.copy(LEARNED, tmp_path / name)
    policy = LearningPolicy(start, tmp_path)
    try:
        saved = policy.save()
    finally:
        policy.close()

    assert saved == tmp_path / name
    assert read_checkpoint(saved).updates == read_checkpoint(LEARNED).updates
    assert_scores(read_checkpoint(saved), "learned")


def test_an_installed_config_keeps_its_meaning():
    text = (FIXTURES / "config/config.yaml").read_text()
    meaning = json.loads((FIXTURES / "config/meaning.json").read_text())
    assert losses(meaning, masked(parse_config(text, Path("/etc/placerd/config.yaml")))) == []
