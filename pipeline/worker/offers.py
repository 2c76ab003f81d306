"""Which models a head has offered on each link, and the sending of those that a peer asks for."""

from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from placerd.pipeline.link.link import PeerLink
from placerd.pipeline.model.store_file import StoredFile
from placerd.pipeline.protocol.link_messages import SEVERAL_MODELS, ModelOffer, Want
from placerd.pipeline.runtime.model_transfer import Uploads


class Offered(NamedTuple):
    offer: ModelOffer
    file: StoredFile


class Offers:
    def __init__(self, *, on_damaged: Callable[[], None]) -> None:
        self._uploads = Uploads(on_damaged=on_damaged)
        self._made: WeakKeyDictionary[PeerLink, dict[str, Offered]] = WeakKeyDictionary()

    def make(self, link: PeerLink, models: Sequence[Offered], single: Offered | None) -> None:
        """Offer those that are new to this link. A peer of 0.1.0 is offered only `single`."""
        if SEVERAL_MODELS not in link.features:
            models = [single] if single else []
        before = self._made.get(link, {})
        self._made[link] = {model.offer.revision: model for model in models}
        for model in models:
            if model.offer.revision not in before:
                link.send(model.offer)

    def is_understood(self, link: PeerLink, revision: str) -> bool:
        """A peer of 0.1.0 ignores a frame's revision, and prepares it as its last offer says."""
        return SEVERAL_MODELS in link.features or revision in self._made.get(link, ())

    def answer(self, link: PeerLink, want: Want, *, frames: int) -> None:
        """A peer that wants a model which has been swapped out will hear that from control."""
        for offer, file in self._made.get(link, {}).values():
            if want.model_id in (offer.model_id, ""):
                self._uploads.answer(link, want, file, frames=frames)
                return
