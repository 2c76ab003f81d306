"""Whatever a model says or gives, the answer is a sound result or an error that explains it."""

import contextlib
import json
import typing

import msgspec
import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from placerd.core.errors import PlacerdError
from placerd.pipeline.model.metadata import read_metadata
from placerd.pipeline.protocol.description import OutputFormat, OutputLayout, ScoreKind
from placerd.pipeline.tasks import Picture, classify, yolo
from placerd.pipeline.tasks_labels import read_labels
from tests.support import detectors

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.integers() | st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)
TEXTS = VALUES.map(repr) | VALUES.map(json.dumps) | st.text("[]{}()'\"\\,:;-*&019 \nnames.uj")
KEYS = ("task", "author", "names", "imgsz", "kpt_shape", "end2end", "args", "head", "stride")
ODD_NUMBERS = st.sampled_from([np.nan, np.inf, -np.inf, 0, -1, 0.5, 1, 3, 1e-30, 3e38, -3e38, 1e9])
LAYOUTS = st.sampled_from(typing.get_args(OutputLayout))
EXTRAS = {
    0: OutputFormat(),
    1: OutputFormat(oriented=True),
    4: OutputFormat(segments=True),
    6: OutputFormat(keypoint_shape=(2, 3)),
}


@given(st.dictionaries(st.sampled_from(KEYS), TEXTS | st.binary(max_size=3)))
def test_any_metadata_is_read_or_left_out(notes):
    metadata = read_metadata({"author": "Ultralytics"} | notes)
    assert (
        msgspec.json.decode(msgspec.json.encode(metadata.names), type=dict[int, str])
        == metadata.names
    )
    assert all(0 < size <= 8192 for size in metadata.picture_size or ())


@given(st.lists(st.text(), min_size=1, max_size=5))
def test_any_names_come_back_as_the_exporter_wrote_them(names):
    names = dict(enumerate(names))
    assert read_metadata({"names": str(names)}).names == names


CELLS = st.sampled_from(["id", "name", "0", "1", "cat", ",", ";", "\n", '"', " ", "# ", "```"])


@given(
    text=TEXTS | st.lists(CELLS).map("".join),
    suffix=st.sampled_from([".txt", ".csv", ".json", ".yaml"]),
)
def test_any_labels_file_is_read_or_refused(tmp_path_factory, text, suffix):
    path = tmp_path_factory.getbasetemp() / f"fuzzed{suffix}"
    path.write_text(text)
    with contextlib.suppress(PlacerdError):
        assert {(type(k), type(v)) for k, v in read_labels(path).items()} == {(int, str)}


def picture(form):
    sizes = {"size": detectors.PICTURE, "input_size": detectors.INPUT}
    return Picture(name=None, resize="letterbox", labels={}, output_format=form, **sizes)


def check(task, outputs, form, **keys):
    try:
        found = task(dict(enumerate(outputs)), picture(form), **keys)
    except PlacerdError as error:
        assert "source." in str(error) or "not numbers" in str(error) or "export it" in str(error)  # noqa: PT017
        return
    json.dumps(found, allow_nan=False)
    scores = [finding["score"] for finding in found]
    assert scores == sorted(scores, reverse=True)
    assert all(0 <= score <= 1 for score in scores)
    for box in (finding["box"] for finding in found if "box" in finding):
        assert box == np.clip(box, 0, detectors.PICTURE * 2).tolist()


@st.composite
def arrays(draw, shapes):
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    values = np.asarray(rng.random(draw(shapes)) * draw(st.sampled_from([0, 1, 1, 200])))
    if draw(st.booleans()):
        values[rng.random(values.shape) < 0.2] = draw(ODD_NUMBERS)
    with np.errstate(all="ignore"):
        return values.astype(draw(st.sampled_from(["f4", "f4", "f2", "u1", "i1", "i8", "?"])))


SIZES = st.sampled_from([0, 1, 1, 2, 5, 6, 7, 32, 38])
SHAPES = st.lists(SIZES, max_size=3) | st.tuples(st.just(1), SIZES, SIZES) | st.just((1, 32, 3, 4))


@given(
    st.lists(arrays(SHAPES), min_size=1, max_size=2), LAYOUTS, st.sampled_from([*EXTRAS.values()])
)
def test_outputs_of_any_shape_are_read_or_refused_by_yolo(outputs, layout, form):
    form = msgspec.structs.replace(form, layout=layout)
    check(yolo, outputs, form, min_score=0.25, max_overlap=0.45)


@given(arrays(SHAPES), st.sampled_from(typing.get_args(ScoreKind)), st.booleans())
def test_outputs_of_any_shape_are_read_or_refused_by_classify(output, scores, ends_linear):
    check(classify, [output], OutputFormat(scores=scores, ends_linear=ends_linear), top_k=5)


@given(
    st.sampled_from([detectors.by_class(), detectors.final(9)]),
    st.sampled_from([*EXTRAS]),
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12), ODD_NUMBERS), max_size=4),
    arrays(st.just((1, 4, 6, 8))),
)
@example(detectors.by_class(), 1, [(0, 0, 3e38)], np.zeros((1, 4, 6, 8)))
def test_damage_to_the_rows_that_matter_gives_sound_objects_or_an_error(
    rows, extra_count, damage, prototypes
):
    rows = detectors.extended(rows, np.ones(extra_count)).astype(np.float32)
    best_first = np.argsort(-rows[:, 4:6].max(axis=1))
    for rank, column, value in damage:
        rows[best_first[rank], column % rows.shape[1]] = value
    table = rows if len(rows) == 9 else rows.T
    check(yolo, [table[None], prototypes], EXTRAS[extra_count], min_score=0.25, max_overlap=0.45)
