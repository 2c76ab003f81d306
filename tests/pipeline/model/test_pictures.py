import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from placerd.pipeline.engines.stages import StageSession
from placerd.pipeline.model import picture_files
from placerd.pipeline.model.errors import InputError
from placerd.pipeline.model.picture_geometry import place
from placerd.pipeline.model.picture_resize import resize_linear
from placerd.pipeline.model.pictures import PICTURE, picture_input, preprocess, suits_old_peer
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.source.frames import file_content
from tests.support import models, resnet

PLAIN = {"mean": (0, 0, 0), "std": (1, 1, 1)}


@pytest.fixture
def taking(tmp_path):
    """A model that takes one input of this shape and type."""

    def build(shape, dtype="float32", input_shapes=None):
        b = models.Builder()
        kind = models.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        ends = [
            models.helper.make_tensor_value_info(name, kind, shape) for name in ("input", "out")
        ]
        b.Identity("input", name="out")
        return models.open_graph(b.save(tmp_path / "model.onnx", ends[:1], ends[1:]), input_shapes)

    return build


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return np.frombuffer(file.getvalue(), np.uint8)


def fed(array, graph, **settings):
    tensors = preprocess({PICTURE: array}, graph, Preprocessing(**settings))
    graph.check_inputs(tensors)
    return tensors["input"][0]


def test_the_cat_is_a_cat_as_png_jpeg_and_pixels_at_every_split(tmp_path):
    (tmp_path / "resnet.onnx").symlink_to(resnet.pretrained_resnet18())
    graph = models.open_graph(tmp_path / "resnet.onnx")
    reference = resnet.picture_inputs(resnet.cat_picture())
    whole = StageSession(graph, (0, graph.block_count))
    with Image.open(resnet.cat_picture()) as cat:
        np.testing.assert_allclose(fed(saved(cat), graph), reference["input"][0], atol=1e-5)
        for array in (saved(cat), saved(cat, "JPEG", quality=95), np.asarray(cat)):
            assert (
                whole.run({"input": fed(array, graph)[None]})["logits"].argmax() == resnet.CAT_CLASS
            )
    models.assert_splits_everywhere(
        graph, [reference], lambda frame: {"logits": resnet.whole_model_logits(frame)}
    )


@pytest.mark.parametrize(
    ("picture", "kind", "expected"),
    [
        (Image.new("L", (9, 7), 51), "PNG", (51, 51, 51)),
        (Image.new("I;16", (9, 7), 51 << 8), "PNG", (51, 51, 51)),
        (Image.new("RGBA", (9, 7), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGB", (9, 7), "red").convert("P"), "GIF", (255, 0, 0)),
        (Image.new("CMYK", (9, 7), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGB", (900, 700), "red"), "JPEG", (255, 0, 0)),
        (Image.new("RGB", (1, 1), "red"), "BMP", (255, 0, 0)),
    ],
    ids=["grey", "16 bits", "transparent", "palette", "CMYK", "large", "one pixel"],
)
def test_pictures_of_every_kind_give_their_colours(taking, picture, kind, expected):
    tensor = fed(saved(picture, kind), taking([1, 3, 4, 4]), **PLAIN)
    np.testing.assert_allclose(255 * tensor[:, 2, 2], expected, atol=2)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_phones_rotation_is_applied(taking, kind):
    sideways = np.zeros((32, 64, 3), np.uint8)
    sideways[:, :32] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = saved(Image.fromarray(sideways), kind, exif=exif)
    tensor = fed(file, taking([1, 3, 8, 8]), **PLAIN)
    assert tensor[:, :3].min() > 0.9 > 0.1 > tensor[:, 5:].max()
    assert file_content(file.tobytes()).size == (32, 64)


def test_the_layout_type_and_channels_come_from_the_model(taking):
    orange = np.full((5, 5, 3), (255, 102, 0), np.uint8)
    assert fed(orange, taking([1, 4, 6, 3], "uint8"))[3, 5].tolist() == [255, 102, 0]
    assert fed(orange, taking([1, 4, 6, 3], "int8"))[3, 5].tolist() == [127, -26, -128]
    assert fed(orange, taking([1, 1, 4, 6]), **PLAIN)[0, 3, 5] == pytest.approx(0.53, abs=0.01)
    backwards = fed(orange, taking([1, 3, 4, 6], "float16"), channel_order="bgr", **PLAIN)
    assert backwards[:, 0, 0] == pytest.approx([0, 0.4, 1], abs=1e-3)
    assert fed(orange, taking(["n", 3, "h", "w"], input_shapes={"input": (4, 3, 6, 8)})).shape == (
        3,
        6,
        8,
    )


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
def test_a_box_found_in_the_input_maps_back_onto_the_picture(taking, resize):
    pixels = np.zeros((200, 400, 3), np.uint8)
    pixels[60:120, 160:260] = 255
    rows, columns = np.nonzero(
        fed(pixels, taking([1, 3, 100, 120]), resize=resize, **PLAIN)[0] > 0.5
    )
    box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    restored = place((400, 200), (120, 100), resize).to_source(box)
    assert restored == pytest.approx([160, 60, 260, 120], abs=2)


def test_a_letterbox_has_grey_bars(taking):
    tensor = fed(np.zeros((4, 8, 3), np.uint8), taking([1, 3, 8, 8]), resize="letterbox", **PLAIN)
    assert np.rint(255 * tensor[0, :, 0]).tolist() == [114, 114, 0, 0, 0, 0, 114, 114]


@pytest.mark.parametrize(
    ("array", "complaint"),
    [
        (np.frombuffer(b"%!PS-Adobe-3.0", np.uint8), "EPS is a program"),
        (saved(Image.effect_noise((64, 64), 50))[:2000], "truncated"),
        (saved(Image.new("1", (200, 200))), "200×200 pixels are too many"),
        (np.zeros((4, 4, 3), np.float32), r"but got float32\[4, 4, 3\]"),
        (np.zeros((0, 4, 3), np.uint8), r"but got uint8\[0, 4, 3\]"),
    ],
)
def test_a_bad_picture_is_explained(taking, monkeypatch, array, complaint):
    monkeypatch.setattr(picture_files, "MAX_PIXELS", 10_000)
    with pytest.raises(InputError, match=complaint):
        fed(array, taking([1, 3, 4, 4]))


def test_a_model_that_takes_no_picture_says_what_it_takes(taking):
    graph, frame = taking([1, 8]), {"input": np.zeros((1, 8), np.float32)}
    assert preprocess(frame, graph, Preprocessing()) is frame
    with pytest.raises(InputError, match=r"expects 'input': float32\[1, 8\]"):
        fed(np.zeros((4, 4, 3), np.uint8), graph)


@pytest.mark.parametrize("factor", range(1, 7))
def test_shrinking_by_a_whole_factor_takes_the_middle_pixels(factor):
    pixels = np.random.default_rng(factor).integers(256, size=(5 * factor, 7 * factor, 3))
    middle = [(factor - 1) // 2, factor // 2]
    squares = pixels.reshape(5, factor, 7, factor, 3)[:, middle][:, :, :, middle]
    picture = Image.fromarray(pixels.astype(np.uint8))
    shrunk = resize_linear(picture, (7, 5), (0, 0, *picture.size))
    np.testing.assert_array_equal(shrunk, (squares.sum((1, 3)) + 2) // 4)


def test_a_720p_jpeg_is_decoded_at_half_its_size_for_a_classifier_alone(taking):
    graph = taking((1, 3, 224, 224))
    with Image.open(resnet.cat_picture()) as cat:
        jpeg = saved(cat.resize((1280, 720)), "JPEG")
    whole = np.asarray(Image.open(io.BytesIO(jpeg.tobytes())))
    levels = 255 * np.abs(fed(jpeg, graph, **PLAIN) - fed(whole, graph, **PLAIN))
    assert 0 < levels.mean() < 1
    assert not suits_old_peer(jpeg, picture_input(graph), Preprocessing())

    for_detector = {"resize": "letterbox"}
    np.testing.assert_array_equal(*(fed(each, graph, **for_detector) for each in (jpeg, whole)))
    assert suits_old_peer(jpeg, picture_input(graph), Preprocessing(**for_detector))
