import io

import av
import numpy as np
import pytest
from PIL import Image

from placerd.pipeline.model.picture_geometry import place
from placerd.pipeline.model.picture_resize import resize_linear
from placerd.pipeline.protocol.description import Preprocessing
from placerd.pipeline.source.video import video_frames
from placerd.pipeline.source.video_scaling import Scaler, VideoPicture
from tests.support.resnet import coffee_picture
from tests.support.sources import write_video

DETECTOR = Preprocessing(resize="letterbox", antialias=False)


def contents(path, input_size, preprocessing=DETECTOR):
    return [frame.load().for_model(input_size, preprocessing) for frame in video_frames(str(path))]


def test_a_video_whose_title_is_not_utf_8_is_read(tmp_path):
    file = io.BytesIO()
    with av.open(file, "w", format="avi") as container:
        container.metadata["title"] = "cafe noir"
        stream = container.add_stream("mpeg4", rate=25, width=32, height=32)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        container.mux(stream.encode())
    path = tmp_path / "clip.avi"
    path.write_bytes(file.getvalue().replace(b"cafe noir", "café noir".encode("latin-1")))
    assert [content.size for content in contents(path, (16, 16))] == [(32, 32)]


@pytest.mark.parametrize(
    ("resize", "shape"), [("letterbox", (63, 35)), ("stretch", (112, 63)), ("crop", (128, 72))]
)
def test_frames_are_upright_and_no_larger_than_the_model_needs(tmp_path, resize, shape):
    pixels = np.zeros((360, 640, 3), np.uint8)
    pixels[:, :320] = 255
    path = write_video(tmp_path / "phone.mp4", [pixels], size=(640, 360), rotation=-90)
    (content,) = contents(path, (63, 63), Preprocessing(resize=resize))
    assert (content.size, content.pixels.shape) == ((360, 640), (*shape, 3))
    assert content.pixels[:25].min() > 200 > 50 > content.pixels[-25:].max()


@pytest.mark.parametrize("size", [(1280, 720), (704, 576), (599, 397)])
@pytest.mark.parametrize("antialias", [False, True])
def test_one_pass_gives_the_pixels_of_converting_in_full_and_then_resizing(size, antialias):
    photograph = np.tile(np.asarray(Image.open(coffee_picture())), (2, 3, 1))
    rgb = av.VideoFrame.from_ndarray(photograph[: size[1], : size[0]].copy())
    frame = rgb.reformat(format="yuv420p")
    left, top, right, bottom = place(size, (320, 320), "letterbox").target
    inner, full = (right - left, bottom - top), frame.to_image()
    smooth = np.asarray(full.resize(inner, Image.Resampling.BILINEAR), int)
    sharp = np.asarray(resize_linear(full, inner, (0, 0, *size)), int)

    preprocessing = Preprocessing(resize="letterbox", antialias=antialias)
    pixels = VideoPicture(frame, Scaler()).for_model((320, 320), preprocessing).pixels

    wanted, other = (smooth, sharp) if antialias else (sharp, smooth)
    assert np.abs(pixels - wanted).mean() < min(2.0, np.abs(pixels - other).mean())


@pytest.mark.parametrize("input_size", [(16, 16), (640, 640)])
@pytest.mark.parametrize(
    ("codec", "pixel_format", "colorspace", "color_range"),
    [
        ("libx264", "yuv420p", "ITU709", "MPEG"),
        ("libx264", "yuv444p", "ITU601", "JPEG"),
        ("libx264", "yuv420p10le", "ITU709", "JPEG"),
        ("ffv1", "yuv420p", "ITU601", "JPEG"),
        ("ffv1", "bgr0", "ITU601", "JPEG"),
    ],
)
def test_colours_are_read_as_the_stream_declares_them(
    tmp_path, codec, pixel_format, colorspace, color_range, input_size
):
    colour = (30, 220, 90)
    frame = av.VideoFrame.from_ndarray(np.full((64, 96, 3), colour, np.uint8)).reformat(
        format=pixel_format, dst_colorspace=colorspace, dst_color_range=color_range
    )
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream(codec, rate=25, width=96, height=64, pix_fmt=pixel_format)
        stream.codec_context.colorspace = {"ITU709": 1, "ITU601": 5}[colorspace]
        stream.codec_context.color_range = {"MPEG": 1, "JPEG": 2}[color_range]
        container.mux([*stream.encode(frame), *stream.encode()])
    (content,) = contents(tmp_path / "a.mkv", input_size)
    assert content.pixels[5, 5].tolist() == pytest.approx(colour, abs=4)
