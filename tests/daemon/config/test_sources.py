import json

import pytest

from placerd.core.errors import ConfigError
from placerd.daemon.config.file import masked, parse_config
from placerd.daemon.config.sources import sources_of

MODELS = "models: {people: {file: p.onnx}, birds: {file: b.onnx}}\n"
ONE_MODEL = "pipeline: {model: m.onnx}\n"


@pytest.fixture
def parse(tmp_path):
    return lambda text: parse_config(text, tmp_path / "c.yaml")


def test_each_source_has_its_own_address_model_and_rate(parse, tmp_path):
    door, feeder = sources_of(
        parse(
            MODELS + "sources:\n"
            "  front door: {uri: 'rtsp://cam/', model: people, max_fps: 5, min_score: 0.6}\n"
            "  feeder:\n    uri: drop\n    model: birds\n    count: robin, blue tit\n"
        )
    ).values()
    assert (door.name, door.uri, door.model) == ("front door", "rtsp://cam/", "people")
    assert (door.keys.max_fps, door.limits) == (5, {"min_score": 0.6})
    assert (feeder.uri, feeder.model) == (str(tmp_path / "drop"), "birds")
    assert (feeder.keys.max_fps, feeder.keys.count) == (None, ("robin", "blue tit"))


def test_source_is_either_the_source_default_or_what_the_others_leave_out(parse):
    others = "sources: {a: {uri: a}, b: {uri: b, max_fps: null}}\n"

    def rates(source):
        sources = sources_of(parse(ONE_MODEL + others + source))
        return {name: (each.model, each.keys.max_fps) for name, each in sources.items()}

    assert rates("source: {max_fps: 2}") == {"a": ("default", 2), "b": ("default", None)}
    assert rates("source: {max_fps: 2, uri: c}") == {
        "default": ("default", 2),
        "a": ("default", None),
        "b": ("default", None),
    }


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (
            ONE_MODEL + "source: {uri: a}\nsources: {default: {uri: b}}",
            ":2: source.uri: .*only one",
        ),
        (
            MODELS + "sources:\n  a:\n    uri: a\n    model: cats",
            ":5: sources.a.model: .*people, b",
        ),
        (MODELS + "sources:\n  a: {uri: a}", ":3: sources.a.model: there are several models"),
        (MODELS + "source:\n  uri: a", "source.model: there are several models"),
        (ONE_MODEL + "sources:\n  a: {max_fps: 5}", ":3: sources.a: .*add `uri:`"),
        (ONE_MODEL + "sources:\n  a/b: {uri: a}", ":3: sources: .*leave out /"),
        (ONE_MODEL + "sources:\n  a: {uri: a, watch: yes, loop: yes}", ":3: sources.a.watch"),
        (ONE_MODEL + "sources:\n  a: {uri: a, task: yolo}", ":3: sources.a.task: .*under its mod"),
        ("sources:\n  a: {uri: a}", ":2: sources.a.uri: has no model"),
    ],
)
def test_a_mistake_names_its_line_and_its_fix(parse, text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse(text)


@pytest.mark.parametrize(
    "entry",
    [
        "door: {uri: 'rtsp://me:Walnut@cam/'}",
        "door: {uri: rtsp://me:Wal,Walnut@cam/}",
        "door: {url: 'rtsp://me:Walnut@cam/'}",
        "door: {uri: a, model: 'rtsp://me:Walnut@cam/'}",
        "door: rtsp://me:Walnut@cam/",
        "rtsp://me:Walnut@cam/: {uri: a}",
        "- rtsp://me:Walnut@cam/",
        "uri: rtsp://me:Walnut@cam/",
    ],
)
def test_no_password_is_shown_wherever_the_address_is_put(parse, entry):
    try:
        said = json.dumps(masked(parse(f"{ONE_MODEL}sources:\n  {entry}")))
    except ConfigError as error:
        said = str(error)
    assert "sources" in said
    assert "Walnut" not in said
