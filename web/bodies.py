"""Reads requests' bodies and writes replies, within a request's share of the budget."""

import asyncio
import zlib
from collections.abc import Collection, Mapping, Sequence
from http import HTTPStatus
from urllib.parse import parse_qsl

import msgspec
from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from placerd.web.budget import Share
from placerd.web.errors import RequestError, TooLargeError, TooSlowError

# A 640×640 float32 input takes 5 MB as binary, and about 25 MB as JSON.
MAX_BODY_BYTES = 32 << 20
MAX_FORM_FIELDS = 16
MAX_PLAIN_FORM_BYTES = 16 << 10
PIECE_BYTES = 256 << 10

# Each opens with a header of its own, which zlib then tells apart.
_COMPRESSED = ("gzip", "deflate")
_ANY_HEADER = 32 + zlib.MAX_WBITS
# aiohttp's reader of forms raises all of these for one that is malformed.
_FORM_ERRORS = (ValueError, LookupError, AssertionError, RuntimeError, HttpProcessingError)


def check_length(request: web.Request) -> None:
    _check_size(request.content_length or 0)


async def read_body(request: web.Request, share: Share) -> bytearray:
    """The whole body, decompressed."""
    encoding = _encoding(request)
    if encoding and encoding not in _COMPRESSED:
        raise RequestError(f"the Content-Encoding must be gzip or deflate, not {encoding[:40]!r}")
    body, inflater = bytearray(), zlib.decompressobj(_ANY_HEADER)
    try:
        async with share.transferring():
            async for piece in request.content.iter_any():
                share.note_moved(len(piece))
                if encoding:
                    await _inflate(inflater, piece, body, share)
                else:
                    _append(body, piece, share)
    except (zlib.error, web.RequestPayloadError, HttpProcessingError) as error:
        raise RequestError(f"cannot read the body: {error}") from None
    if encoding and not inflater.eof:
        raise RequestError(f"the {encoding} body is cut short")
    return body


async def read_form(
    request: web.Request, share: Share, names: Collection[str]
) -> dict[str, bytearray]:
    """Those of these fields and files that the form has."""
    if request.content_type == "multipart/form-data":
        if _encoding(request):
            raise RequestError("a form must be sent without a Content-Encoding")
        try:
            async with share.transferring():
                return await _read_parts(request, share, names)
        except (*_FORM_ERRORS, web.RequestPayloadError) as error:
            raise RequestError(f"cannot read the multipart form: {str(error)[:200]}") from None
    body = await read_body(request, share)
    fields = parse_qsl(body[:MAX_PLAIN_FORM_BYTES].decode(errors="replace"))
    return {name: bytearray(value.encode()) for name, value in fields if name in names}


def json_reply(content: object, status: int = HTTPStatus.OK) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json")


async def stream_reply(
    request: web.Request, share: Share, buffers: Sequence[memoryview], headers: Mapping[str, str]
) -> web.StreamResponse:
    """Send a reply that may be large, a piece at a time and without a copy."""
    reply = web.StreamResponse(headers=headers)
    reply.content_length = sum(map(len, buffers))
    share.hold_reply(reply.content_length)
    try:
        async with share.transferring():
            await reply.prepare(request)
            for buffer in buffers:
                for start in range(0, len(buffer), PIECE_BYTES):
                    await reply.write(piece := buffer[start : start + PIECE_BYTES])
                    share.note_moved(len(piece))
            await reply.write_eof()
    except (TooSlowError, ConnectionError):
        if request.transport:
            request.transport.abort()
    return reply


def _encoding(request: web.Request) -> str:
    encoding = request.headers.get("Content-Encoding", "").lower()
    return "" if encoding == "identity" else encoding


async def _inflate(
    inflater: "zlib._Decompress", piece: bytes, body: bytearray, share: Share
) -> None:
    while inflated := inflater.decompress(piece, PIECE_BYTES):
        _append(body, inflated, share)
        share.note_moved(len(inflated))
        piece = inflater.unconsumed_tail
        await asyncio.sleep(0)  # A small body can take long to inflate.
    if inflater.unused_data:
        raise RequestError("more follows the end of the compressed body")


async def _read_parts(
    request: web.Request, share: Share, names: Collection[str]
) -> dict[str, bytearray]:
    form: dict[str, bytearray] = {}
    parts = await request.multipart()
    for _ in range(MAX_FORM_FIELDS + 1):
        if (part := await parts.next()) is None:
            return form
        if not isinstance(part, BodyPartReader):
            raise RequestError("a form cannot hold another form")
        content = bytearray()
        while not part.at_eof():
            piece = await part.read_chunk(PIECE_BYTES)
            share.note_moved(len(piece))
            _append(content, piece, share)
        if part.name in form:
            raise RequestError(f"the form has more than one {part.name!r}")
        if part.name and part.name in names:
            form[part.name] = content
    raise RequestError(f"a form may have at most {MAX_FORM_FIELDS} fields")


def _append(content: bytearray, piece: bytes, share: Share) -> None:
    _check_size(share.held_bytes + len(piece))
    share.grow(len(piece))
    content += piece


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise TooLargeError(
            f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB, which also holds once it "
            "is decompressed; send tensors as binary data, or a smaller picture"
        )
