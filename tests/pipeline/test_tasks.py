import numpy as np
import pytest

from placerd.core.errors import PlacerdError
from placerd.pipeline.protocol.description import TaskSettings
from placerd.pipeline.tasks import Picture, load_task

PETS = {0: "cat", 1: "dog", 2: "señor"}


def run(task, output, *, labels=None, **settings):
    """On a 1280×640 picture, letterboxed into 640×640: half the size, and 160 pixels down."""
    picture = Picture(
        name="a.jpg",
        size=(1280, 640),
        input_size=(640, 640),
        resize="letterbox",
        labels=labels or {},
    )
    function = load_task(TaskSettings(task=task, **settings))
    return function({"output": np.asarray(output)}, picture)


@pytest.mark.parametrize(
    "scores",
    [
        np.log([[0.2, 0.6, 0.2]]) + 1000,
        [[0.2, 0.6, 0.2]],
        np.uint8([[51, 153, 51]]).reshape(1, 3, 1, 1),
    ],
    ids=["logits", "probabilities", "quantised"],
)
def test_classify_gives_the_top_classes_as_probabilities(scores):
    assert run("classify", scores, labels=PETS, top_k=2) == [
        {"class": 1, "label": "dog", "score": 0.6},
        {"class": 0, "label": "cat", "score": 0.2},
    ]


def test_without_labels_a_class_is_called_by_its_number():
    assert [found["label"] for found in run("classify", [[0.0, 5.0]])] == ["1", "0"]


@pytest.mark.parametrize(
    ("task", "output", "complaint"),
    [
        ("classify", np.zeros((1, 84, 100)), r"gives \[1, 84, 100\]; choose another source.task"),
        ("classify", [[np.nan, 0, 0]], "not numbers"),
        ("classify", np.zeros((1, 2)), "names 3 classes, but the model has 2"),
        ("classify", np.zeros((1, 4)), "names 3 classes, but the model has 4"),
        ("yolo", np.zeros((1, 1000)), r"gives \[1, 1000\]; choose another source.task"),
        ("yolo", np.zeros((1, 84, 100)), "names 3 classes, but the model has 80"),
    ],
)
def test_outputs_that_do_not_suit_the_task_or_the_labels_are_explained(task, output, complaint):
    with pytest.raises(PlacerdError, match=complaint):
        run(task, output, labels=PETS)


def yolo_output(layout):
    found = [
        # Centre, size, class and score.
        (102, 260, 100, 100, 0, 0.8),  # The same cat again.
        (100, 260, 100, 100, 0, 0.9),
        (100, 260, 100, 100, 1, 0.7),  # A dog in the same place.
        (620, 470, 100, 100, 0, 0.6),  # Another cat, partly outside the picture.
        (300, 300, 50, 50, 2, 0.1),
    ]
    rows = np.zeros((100, 8), np.float32)
    for row, (*box, number, score) in zip(rows, found, strict=False):
        row[:5], row[5 + number] = (*box, 0.95), score / 0.95
    by_class = rows[:, 4:5] * rows[:, 5:]
    corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    return {
        "v5": rows,
        "v8": np.hstack([rows[:, :4], by_class]).T,
        "v10": np.column_stack([corners, by_class.max(1), by_class.argmax(1)]),
    }[layout][None]


@pytest.mark.parametrize("layout", ["v5", "v8", "v10"])
def test_yolo_gives_each_object_once_in_the_pictures_own_pixels(layout):
    assert run("yolo", yolo_output(layout), labels=PETS) == [
        {"class": 0, "label": "cat", "score": 0.9, "box": [100, 100, 300, 300]},
        {"class": 1, "label": "dog", "score": 0.7, "box": [100, 100, 300, 300]},
        {"class": 0, "label": "cat", "score": 0.6, "box": [1140, 520, 1280, 640]},
    ]


def test_yolos_thresholds_are_the_users():
    assert len(run("yolo", yolo_output("v8"), min_score=0.05, max_overlap=0.99)) == 5
    assert run("yolo", yolo_output("v8"), min_score=0.95) == []


def test_a_users_task_may_import_its_neighbours_and_return_numpy_values(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    (tmp_path / "task_neighbour.py").write_text("SCALE = 2")
    (tmp_path / "mine.py").write_text(
        "from task_neighbour import SCALE\n"
        "def task(outputs, picture):\n"
        "    return {picture.name: SCALE * outputs['output'], 'best': outputs['output'].argmax()}"
    )
    assert run(f"{tmp_path}/mine.py:task", [1, 2]) == {"a.jpg": [2, 4], "best": 1}


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        (None, "there is no Python file"),
        ("def other(): pass", "has no function 'task'"),
        ("def task(:", "SyntaxError"),
        ("raise SystemExit(3)", "line 1: SystemExit"),
        ("def task(o, p):\n    return o['logits']", "line 2: KeyError: 'logits'"),
        ("def task(o, p): return print", "cannot be published as JSON"),
        ("def task(o, p): return 'x' * 2_000_000", "over 1 MB"),
    ],
)
def test_a_mistake_in_a_users_task_is_explained(tmp_path, code, complaint):
    if code:
        (tmp_path / "mine.py").write_text(code)
    with pytest.raises(PlacerdError, match=complaint):
        run(f"{tmp_path}/mine.py:task", [1])
