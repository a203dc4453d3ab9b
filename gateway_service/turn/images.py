"""A prompt's images: each new one is checked, and gets as many ids as the engine will give it."""

from collections.abc import Mapping, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from client_sdk.blobs import Blobs, ImageSpan
from gateway_service.codec import Context
from gateway_service.core.decoding import from_base64
from gateway_service.core.images import ImageFile, Marker, PromptImages, spans_in
from gateway_service.core.pixels import is_transparent
from gateway_service.engines.waiting import Wait
from gateway_service.errors import ContextOverflow, InvalidRequest, NoImages
from gateway_service.runtime.gateway import Gateway
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Turn


class TurnImages(Struct, frozen=True):
    for_engine: PromptImages | None = None
    spans: tuple[ImageSpan, ...] = ()
    """Of those that the turn adds."""
    blobs: Blobs = {}
    """The files that the session does not have yet."""


NO_IMAGES = TurnImages()


class RequestImages:
    def __init__(
        self, gateway: Gateway, tree: Tree, files: Sequence[ImageFile], turn_id: str, wait: Wait
    ) -> None:
        self._gateway, self._tree, self._turn_id, self._wait = gateway, tree, turn_id, wait
        self._files: Mapping[str, ImageFile] = {file.image.digest: file for file in reversed(files)}
        self._blobs: dict[str, bytes] = {}

    async def place(self, parent: Turn | None, context: Context, start: int, limit: int) -> TurnImages:
        """`start` ids come before the context, and the prompt may have `limit`."""
        vision = self._gateway.codec.vision
        if not (self._files and vision.marker):
            return NO_IMAGES
        counts: list[int] = []
        for image in context.images:
            counts.append(await self._tokens(self._files[image.digest], vision.marker))
            # Tiny files can hold huge pictures, so a hopeless prompt's are not all decoded.
            if start + sum(counts) > 2 * limit:
                raise ContextOverflow(start + sum(counts) * len(context.images) // len(counts), limit)
        counted = zip(context.images, counts, strict=True)
        spans = spans_in(context.ids, vision.marker.placeholder, counted, start)
        earlier = [span for turn in (self._tree.path(parent) if parent else ()) for span in turn.images]
        files = [self._files[span.digest] for span in earlier + spans]
        tokens = sum(span.end - span.start for span in earlier + spans)
        for_engine = PromptImages(files, tokens, vision.marker, vision.placeholder_ids)
        return TurnImages(for_engine, tuple(spans), self._blobs)

    async def _tokens(self, file: ImageFile, marker: Marker) -> int:
        digest, latest = file.image.digest, self._tree.latest
        if digest not in self._tree.blobs and digest not in self._blobs:
            file, self._blobs[digest] = await self._gateway.compute(partial(_decoded, file), large=True)
        try:
            return await self._gateway.engines.image_tokens(
                marker,
                file,
                preferred=latest.worker if latest else None,
                turn_id=self._turn_id,
                wait=self._wait,
            )
        except NoImages as refused:
            advice = "Or start the gateway with --replace-images to swap each image for a short note."
            raise InvalidRequest(f"`{file.path}` is an image. {refused} {advice}", file.path) from None
        except ContextOverflow:
            raise
        except InvalidRequest as refused:
            raise InvalidRequest(f"`{file.path}`: {refused}", file.path) from None


def _decoded(file: ImageFile) -> tuple[ImageFile, bytes]:
    data = from_base64(file.standard_base64())
    return replace(file, is_transparent=is_transparent(data, file.path)), data
