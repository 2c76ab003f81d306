import os

import pytest

from placerd.core.errors import PlacerdError
from placerd.pipeline.tasks_labels import read_labels

PETS = {0: "cat", 1: "dog", 2: "señor"}
LEVELS = [f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 9)}]" for n in range(12)]
ALIAS_BOMB = "\n".join(["l0: &l0 [cat]", *LEVELS, "names: *l12"]).encode()
REPEATED_NAME = b"a: &a " + b"x" * 100_000 + b"\nnames: [" + b"*a," * 1000 + b"]"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", "cat\ndog\nseñor".encode()),
        ("notepad.txt", "cat \r\ndog\r\nseñor\r\n\r\n".encode("utf-8-sig")),
        ("powershell.txt", "cat\r\ndog\r\nseñor\r\n".encode("utf-16")),
        ("old.names", "cat\rdog\rseñor\r".encode("cp1252")),
        ("numbered.txt", "2  señor\n0: cat\n1,dog\n".encode()),
        ("dict.txt", "{0: 'cat',\r\n 1: 'dog',\r\n 2: 'señor'}\r\n".encode("utf-16")),
        ("json.txt", b'["cat", "dog", "se\\u00f1or"]'),
        ("classes.py", "CLASSES = (\n  'cat',\n  'dog',\n  'señor',\n)\n".encode()),
        ("yaml.txt", "nc: 3\r\nnames: [cat, dog, señor]\r\n".encode()),
        ("flow.txt", "[cat, dog, señor]\n".encode()),
        ("commas.txt", "cat, dog, señor\n".encode()),
        ("deepstream.txt", "cat;dog;señor;".encode()),
        ("pasted.txt", '"cat",\n"dog",\n"señor"\n'.encode()),
        ("excel.csv", 'id;name\r\n0;"cat"\r\n1;dog\r\n2;señor\r\n;\r\n'.encode("cp1252")),
        ("report.csv", "sep=,\nPets,\nName,ID,n\nseñor,2.0,1\ncat,0.0,1\ndog,1.0,5\n".encode()),
        ("titled.csv", "Pets,,\nNr,Tier,\n0,cat,\n1,dog,\n2,señor,\n,,\n".encode()),
        ("yamnet.csv", 'index,mid,display_name\n0,/m/1,"cat"\n1,/m/2,dog\n2,/m/3,señor'.encode()),
        ("commented.txt", "# Pets, 2025\ncat\ndog\nseñor\n".encode()),
        ("chat.json", '```json\n["cat", "dog", "señor"]\n```\n'.encode()),
        ("list.json", b'["cat", "dog", "se\\u00f1or"]'),
        ("config.json", '{"id2label": {"0": "cat", "1": "dog", "2": "señor"}}'.encode()),
        ("keras.json", '{"0": ["n1", "cat"], "1": ["n2", "dog"], "2": ["n3", "señor"]}'.encode()),
        ("data.yaml", "path: pets\nnames:\n  0: cat\n  1: dog\n  2: señor\n".encode()),
    ],
)
def test_labels_are_read_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_labels(tmp_path / name) == PETS


@pytest.mark.parametrize(
    ("name", "names", "text"),
    [
        ("a.txt", ["30 km/h", "50 km/h"], "30 km/h\n50 km/h"),
        ("a.yaml", ["no", "007"], "[no, 007]"),
        ("a.txt", ["[unknown]", "tench, Tinca"], "[unknown]\ntench, Tinca"),
        ("a.txt", ["#", ",", ";", "a"], "#\n,\n;\na"),
        ("a.txt", ["name", "label", "id"], "name\nlabel\nid"),
        ("a.txt", ["(none)", "'tis"], "(none)\n'tis"),
    ],
)
def test_names_that_look_like_something_else_stay_names(tmp_path, name, names, text):
    (tmp_path / name).write_text(text)
    assert read_labels(tmp_path / name) == dict(enumerate(names))


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.txt", None, "No such file"),
        ("a.txt", b"\n", "holds no names"),
        ("a.txt", b"\x08\0\x12", "not text"),
        ("a.txt", b"{0: 'cat',\n1: 'dog'", "neither JSON nor a Python literal"),
        ("a.txt", b"['cat', __import__('os').abort()]", "neither JSON nor a Python literal"),
        ("a.json", b'["\\ud800"]', "surrogates"),
        pytest.param("a.yaml", ALIAS_BOMB, "not a list", id="aliases"),
        pytest.param("a.txt", ALIAS_BOMB, "not a list", id="aliases-in-text"),
        pytest.param("a.yaml", REPEATED_NAME, "far too long", id="repeated"),
        pytest.param("a.yaml", b"[" + b"a," * 100_000 + b"]", "too large", id="long"),
        pytest.param("a.json", b"[" + b"[]," * 300_000 + b"]", "too large", id="lists"),
        ("a.csv", b"id,name\n0,cat\n0,dog", "'dog'.* a class number of its own"),
        ("a.csv", b"id,name\n", "holds no names"),
        ("a.json", b'["cat", null]', "not null"),
        ("a.json", b"[", "Expecting value"),
        ("a.json", b'{"cat": 0}', "names by class number"),
    ],
)
def test_unusable_labels_are_explained(tmp_path, name, content, complaint):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(PlacerdError, match=f"(?s){name}: .*{complaint}"):
        read_labels(tmp_path / name)


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "labels.txt")
    with pytest.raises(PlacerdError, match="not a file"):
        read_labels(tmp_path / "labels.txt")
