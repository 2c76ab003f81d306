"""Synthetic camera footage: a photograph, with noise, changing light, a clock and visitors."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from placerd.support.files import replacing
from tests.support.resnet import CACHE, cat_picture, coffee_picture


@dataclass(frozen=True)
class Visit:
    """A figure walks in from the left for `walk_s`, and stands there until `end_s`."""

    start_s: float
    end_s: float
    height_ratio: float = 0.4
    walk_s: float = 1.0


def footage(size, *, seconds, fps, visits=(), noise=4.0, light=lambda _time_s: 1.0, seed=0):
    """RGB frames. `noise` is a standard deviation in grey levels, and `light` a factor."""
    width, height = size
    scene, cat = Image.open(coffee_picture()).resize(size), Image.open(cat_picture()).reduce(2)
    noises = noise * np.random.default_rng(seed).standard_normal((height + 64, width, 1), "f4")
    font = ImageFont.load_default(height / 30)
    for number in range(round(seconds * fps)):
        time_s, picture = number / fps, scene.copy()
        for visit in visits:
            if visit.start_s <= time_s < visit.end_s:
                tall = round(visit.height_ratio * height)
                walked = min(1, (time_s - visit.start_s + 1 / fps) / visit.walk_s)
                figure = cat.resize((tall // 3, tall))
                picture.paste(figure, (round(walked * width / 3), height - tall - height // 10))
        clock = f"12:{int(time_s) // 60:02}:{int(time_s) % 60:02}"
        ImageDraw.Draw(picture).text((8, 8), clock, "white", font)
        shift = 23 * number % 64
        pixels = np.asarray(picture) * np.float32(light(time_s)) + noises[shift : shift + height]
        yield pixels.clip(0, 255).astype(np.uint8)


def write_clip(path, frames, *, fps, **options):
    """H.264 as a camera makes it: no B-frames, and a key frame every two seconds."""
    settings = {"preset": "veryfast", "bf": "0", "g": str(2 * fps), "crf": "26"}
    with av.open(path, "w", **options) as container:
        stream = container.add_stream("libx264", rate=fps, options=settings)
        for pixels in frames:
            if not stream.codec_context.is_open:
                stream.height, stream.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


def cached_clip(name, make_frames, *, fps):
    """The path of an MP4 that is made once, for as long as this file stays as it is."""
    path = CACHE / f"clips-{zlib.crc32(Path(__file__).read_bytes()):08x}" / f"{name}.mp4"
    if not path.exists():
        with replacing(path, sync=False) as draft:
            write_clip(draft, make_frames(), fps=fps)
    return path


def repeated(clip, target, *, seconds, **options):
    """A clip over and over for that long, without encoding it again."""
    with av.open(target, "w", **options) as output:
        stream, offset_s = None, 0
        while offset_s < seconds:
            with av.open(clip) as once:
                video = once.streams.video[0]
                stream = stream or output.add_stream_from_template(video)
                for packet in once.demux(video):
                    if packet.size:
                        packet.pts = packet.dts = packet.pts + round(offset_s / video.time_base)
                        packet.stream = stream
                        output.mux(packet)
                offset_s += video.duration * video.time_base
    return target
