"""Which picture formats are read, and what to tell the owner of a file that is not."""

import functools
import io
import re
import struct

import PIL
from PIL import ExifTags, Image

from placerd.pipeline.model.errors import InputError

RELEASED_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
"""What every version of placerd reads."""

# All that Pillow decodes by itself; those with no signature come last. Not EPS, for which it
# starts Ghostscript, nor IPTC, which may wrap an EPS.
_FORMATS = (
    *RELEASED_FORMATS,
    *("AVIF", "JPEG2000", "QOI", "PSD", "ICO", "ICNS", "CUR", "DIB", "PCX", "DCX", "DDS", "BLP"),
    *("FITS", "FLI", "FTEX", "GBR", "MCIDAS", "MSP", "PIXAR", "SGI", "SUN", "XBM", "XPM"),
    *("XVTHUMB", "IM", "IMT", "PCD", "SPIDER", "TGA"),
)

ANIMATION_SUFFIXES = (".apng", ".avifs", ".fli", ".flc")
"""Videos when named on their own. In a folder of pictures, each gives its first frame."""

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".pjpeg", ".pjp", ".mpo", ".png", ".bmp", ".dib"),
    *(".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".avif", ".qoi"),
    *(".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".psd", ".ico", ".icns", ".cur", ".pcx"),
    *(".dcx", ".dds", ".blp", ".fits", ".fit", ".fts", ".ftc", ".ftu", ".gbr", ".msp", ".pxr"),
    *(".sgi", ".rgb", ".rgba", ".bw", ".ras", ".xbm", ".xpm", ".im", ".pcd", ".spi", ".tga"),
    *(".icb", ".vda", ".vst"),
    *ANIMATION_SUFFIXES,
    # These are not read. They are listed so that each gets an error, and none is overlooked.
    *(".heic", ".heif", ".hif", ".jxl", ".jxr", ".eps", ".ps", ".svg", ".wmf", ".emf", ".iim"),
    *(".exr", ".hdr", ".pam", ".xcf", ".dcm", ".dng", ".raw", ".cr2", ".cr3", ".nef", ".arw"),
    *(".orf", ".rw2", ".raf", ".pef", ".srw"),
)

_CONVERT = "save it as JPEG or PNG"
_RAW = f"a camera's raw file is not read; {_CONVERT}"
_UNKNOWN = (
    "the picture is none of JPEG, PNG and the other formats that are read: "
    "it is damaged, or not a picture"
)
_UNREAD = {
    rb".{4}ftyp.{0,40}avi[fs]": (
        f"this AVIF is damaged, or Pillow {PIL.__version__} cannot decode it; "
        f"AVIF needs Pillow 11.3 or later (pip install -U pillow), or else {_CONVERT}"
    ),
    rb".{4}ftyp(he[iv][cxms]|m[is]f1)": (
        f"HEIC (HEIF) is not read; {_CONVERT}, or set an iPhone's camera to Most Compatible"
    ),
    rb"\xff\x0a|.{4}JXL ": f"JPEG XL is not read; {_CONVERT}",
    rb"%!PS|\xc5\xd0\xd3\xc6": f"EPS is a program, and is never run; {_CONVERT}",
    rb".{0,200}<svg": f"SVG is not read; {_CONVERT}",
    rb"v/1\x01": f"OpenEXR is not read; {_CONVERT}",
    rb".{4}ftypcrx |FUJIFILM|IIR[OS]|IIU\0": _RAW,
    rb"\Z": "the file is empty, where a picture such as a JPEG or PNG should be",
}
_MAX_ICON_SIDE = 1024


def open_header(file: bytes) -> Image.Image:
    """The picture, with its size and mode known and its pixels not yet decoded."""
    _check_icon(file)
    try:
        picture = Image.open(io.BytesIO(file), formats=_installed_formats())
    except Image.DecompressionBombError as error:
        raise InputError("the picture has far too many pixels") from error
    except Exception as error:
        reasons = (why for start, why in _UNREAD.items() if re.match(start, file, re.DOTALL))
        raise InputError(next(reasons, _UNKNOWN)) from error
    # Most raw files are TIFFs that begin with a thumbnail, which would pass for the photograph.
    tags = getattr(picture, "tag_v2", {})
    if tags.get(ExifTags.Base.NewSubfileType) == 1 and ExifTags.Base.SubIFDs in tags:
        raise InputError(_RAW)
    return picture


@functools.cache
def _installed_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _check_icon(file: bytes) -> None:
    """An icon's header does not bind the PNGs inside it, which Pillow decodes at any size."""
    if file.startswith((b"\0\0\1\0", b"icns")):
        for header in re.finditer(rb"\0\0\0\rIHDR(.{8})", file, re.DOTALL):
            if max(struct.unpack(">II", header[1])) > _MAX_ICON_SIDE:
                raise InputError(f"an icon may be at most {_MAX_ICON_SIDE} pixels wide and high")
