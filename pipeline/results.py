"""Turns the outputs for a picture into its result, as the running node's config asks."""

from typing import Any

import msgspec
from msgspec.structs import replace

from placerd.pipeline.client import Client
from placerd.pipeline.client_session import Outputs
from placerd.pipeline.model.picture_geometry import Size
from placerd.pipeline.protocol.description import Description
from placerd.pipeline.result_decoder import ResultDecoder


class ResultReader:
    """Follows swaps: outputs are always read by the description of the model that made them.

    Raises a `PlacerdError` when it is made if the model can give no results at all.
    `limits` take the place of the model's own `top_k`, `min_score` or `max_overlap`.
    """

    def __init__(self, client: Client, **limits: float) -> None:
        self._limits = limits
        self._client = client
        self._decoder = self._decoder_for(None)

    @property
    def description(self) -> Description:
        """Of the model whose outputs were read last."""
        return self._decoder.description

    @property
    def input_size(self) -> Size:
        return self._decoder.input_size

    def read(self, outputs: Outputs, *, name: str | None, size: Size) -> Any:
        """The result for a picture of that name and upright size, or a `PlacerdError`."""
        return self._decoder_of(outputs).read(outputs, name=name, size=size)

    def follow(self, outputs: Outputs) -> None:
        """After a swap, wait for the node to describe the new model, so that `read` need not."""
        self._decoder_of(outputs)

    def _decoder_of(self, outputs: Outputs) -> ResultDecoder:
        decoder = self._decoder
        if outputs.revision != decoder.description.revision:
            decoder = self._decoder = self._decoder_for(outputs.revision)
        return decoder

    def _decoder_for(self, revision: str | None) -> ResultDecoder:
        description = msgspec.convert(self._client.describe(revision), Description)
        settings = replace(description.settings, **self._limits)
        return ResultDecoder(replace(description, settings=settings))
