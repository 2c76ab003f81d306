import io

import numpy as np
import pytest
from PIL import Image

from placerd.pipeline.source.whole_files import is_whole


def saved(kind, **options):
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Truncated File")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM"])
def test_no_piece_of_a_picture_is_whole(kind):
    file = saved(kind)
    assert is_whole(file)
    assert not [size for size in range(0, len(file) - 4, 37) if is_whole(file[:size])]


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_is_judged_by_its_own_end_and_not_its_thumbnails(progressive):
    file = saved("JPEG", progressive=progressive, exif=b"Exif\0\0" + saved("JPEG"))
    assert is_whole(file + b"a phone's motion video")
    assert not [size for size in range(0, len(file), 11) if is_whole(file[:size])]


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_file_that_was_given_its_full_size_first_is_not_whole(kind):
    file = saved(kind)
    assert not is_whole(file[: len(file) // 2].ljust(len(file), b"\0"))
