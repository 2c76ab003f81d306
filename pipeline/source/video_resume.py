"""Goes on with a video file where an earlier process stopped."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping

from placerd.pipeline.source.frames import Content, SourceError, SourceFrame
from placerd.support.uris import shown


class DamagedVideoError(SourceError):
    """A video failed twice at the same frame, so trying again is of no use."""


def resumed_video(
    uri: str,
    *,
    after: bytes,
    deadly: Mapping[bytes, str],
    on_packet: Callable[[bytes], None],
) -> Iterator[SourceFrame]:
    """The frames after the one with that mark, which is its count.

    The earlier ones are decoded again, since seeking is not exact in every format. `on_packet` is
    given each packet's mark before it is decoded. One that is `deadly` gives an error instead.
    """
    done, count = int(after) if after.isdigit() else 0, 0
    try:
        for count, frame in enumerate(_frames(uri, deadly, on_packet), 1):
            if count > done:
                yield dataclasses.replace(frame, mark=b"%d" % count)
    except SourceError as error:
        if 0 < done == count:
            raise DamagedVideoError(str(error), "The rest of the video cannot be read.") from error
        raise


def _frames(
    uri: str, deadly: Mapping[bytes, str], on_packet: Callable[[bytes], None]
) -> Iterator[SourceFrame]:
    try:
        from placerd.pipeline.source.video import video_frames
    except ModuleNotFoundError as error:
        raise SourceError(
            f"{shown(uri)} needs PyAV. In placerd's source folder, run: pip install '.[video]'"
        ) from error
    packets = itertools.count()
    passed: list[SourceFrame] = []

    def may_decode() -> bool:
        mark = b"packet %d" % next(packets)
        on_packet(mark)
        if error := deadly.get(mark):
            passed.append(SourceFrame(functools.partial(_fail, error), time.time()))
        return not error

    for frame in video_frames(uri, may_decode=may_decode):
        yield from passed
        passed.clear()
        yield frame
    yield from passed


def _fail(error: str) -> Content:
    raise SourceError(error)
