"""Gets a model from a head to a peer that lacks it.

The peer asks for each chunk by its offset. So it sets the pace, nothing piles up in memory, and a
transfer carries on where it was after the link has been lost.
"""

import asyncio
import queue
from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

from placerd.core.errors import PlacerdError
from placerd.pipeline.link.link import PeerLink
from placerd.pipeline.model.errors import ModelDamagedError
from placerd.pipeline.model.store import ModelStore
from placerd.pipeline.model.store_file import CHUNK_BYTES, StoredFile
from placerd.pipeline.protocol.link_messages import Chunk, ModelOffer, Want
from placerd.pipeline.runtime.context import reason_for
from placerd.pipeline.runtime.pool import ThreadPool

# A megabyte under way fills 400 Mbit/s at a round trip of 20 ms.
CHUNKS_UNDER_WAY = 4
MAX_UNANSWERED_WANTS = 4 * CHUNKS_UNDER_WAY


class Uploads:
    """The head's side. It sends a file that it has open, which may have been deleted since."""

    def __init__(self, *, on_damaged: Callable[[], None]) -> None:
        self._on_damaged = on_damaged
        self._disk = ThreadPool("upload")
        self._unanswered: WeakKeyDictionary[PeerLink, int] = WeakKeyDictionary()

    def answer(self, link: PeerLink, want: Want, file: StoredFile, *, frames: int = 0) -> None:
        """Up to `frames` of the link's unsent messages are frames, and not the peer's doing."""

        def send(chunk: bytes | Exception) -> None:
            self._unanswered[link] -= 1
            if isinstance(chunk, ModelDamagedError):
                self._on_damaged()
            elif isinstance(chunk, Exception):
                link.close(f"cannot send it the model: {reason_for(chunk)}")
            else:
                link.send(Chunk(file.model_id, want.offset), [chunk])

        self._unanswered[link] = self._unanswered.get(link, 0) + 1
        if self._unanswered[link] + link.unsent_messages > MAX_UNANSWERED_WANTS + frames:
            link.close("it asked for too much of the model at once")
        else:
            self._disk.run(lambda: _read(file, want.offset), send)


def _read(file: StoredFile, offset: int) -> bytes:
    if offset >= len(file.content):
        raise PlacerdError(f"the model has no chunk at {offset}")
    if offset == 0:
        file.verify()
    return file.chunk(offset)


class Download:
    """The peer's side. `ask` sends to the head, if there is a link to it."""

    def __init__(self, offer: ModelOffer, ask: Callable[[Want], None]) -> None:
        self._offer = offer
        self._ask = ask
        self._loop = asyncio.get_running_loop()
        self._arrived: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
        self._asked_bytes = self._arrived_bytes = self._stored_bytes = 0

    async def into(self, store: ModelStore) -> None:
        offer = self._offer
        try:
            await asyncio.to_thread(store.receive, offer.model_id, offer.size_bytes, self._chunks())
        finally:
            self._arrived.put(None)

    def resume(self) -> None:
        """There is a new link, and what was asked on the last one is lost."""
        self._asked_bytes = self._arrived_bytes
        self._ask_ahead(self._stored_bytes)

    def take(self, chunk: Chunk, body: memoryview) -> None:
        expected = (self._offer.model_id, self._arrived_bytes)
        if (chunk.model_id, chunk.offset) == expected and chunk.offset < self._asked_bytes:
            self._arrived_bytes += CHUNK_BYTES
            self._arrived.put(body)

    def _chunks(self) -> Iterator[memoryview]:
        """For the storing thread."""
        for offset in range(0, self._offer.size_bytes, CHUNK_BYTES):
            self._loop.call_soon_threadsafe(self._ask_ahead, offset)
            if (body := self._arrived.get()) is None:
                return
            yield body

    def _ask_ahead(self, stored_bytes: int) -> None:
        self._stored_bytes = stored_bytes
        limit = min(stored_bytes + CHUNKS_UNDER_WAY * CHUNK_BYTES, self._offer.size_bytes)
        while self._asked_bytes < limit:
            self._ask(Want(self._asked_bytes, self._offer.model_id))
            self._asked_bytes += CHUNK_BYTES
