"""How many ids a worker makes of an image. It is asked, since its flags can change how it resizes."""

import base64
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gateway_service.core.conversation import Image
from gateway_service.core.images import ImageFile, Marker, PromptImages
from gateway_service.core.pixels import plain_png
from gateway_service.engines import exchange
from gateway_service.engines.link import Link
from gateway_service.engines.profile import Profile
from gateway_service.engines.recording import BEHIND_A_ROUTER
from gateway_service.errors import ContextOverflow, EngineFault, InvalidRequest, NoImages

MOST_SIZES = 16_384
TRIAL_SIDE = 64
TRANSPARENT = (
    "the image has transparent pixels. This engine would paint a background behind them, which a trainer "
    "would not see. Send it on a background of your own."
)


class ImageMeter:
    """For one worker, until its settings are read anew. Each answer also proves that it keeps our ids."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._tokens: dict[tuple[int, int], int] = {}

    async def tokens(self, profile: Profile, marker: Marker, file: ImageFile) -> int:
        if file.is_transparent and profile.api.paints_background:
            raise InvalidRequest(TRANSPARENT)
        size = file.image.width, file.image.height
        if (tokens := self._tokens.get(size)) is None:
            await self.prove(profile, marker)
            tokens = await self._ask(profile, marker, file)
            if len(self._tokens) >= MOST_SIZES:
                self.forget()
            self._tokens[size] = tokens
        return tokens

    async def prove(self, profile: Profile, marker: Marker) -> None:
        """With an image of our own, so that a refusal is never the agent's fault."""
        if self._tokens:
            return
        if profile.image_remedy:
            raise NoImages(profile.image_remedy)
        try:
            self._tokens[TRIAL_SIDE, TRIAL_SIDE] = await self._ask(profile, marker, _trial_file())
        except InvalidRequest as refused:
            raise NoImages(f"{str(refused).rstrip('.')}. {profile.api.image_advice}") from None

    @asynccontextmanager
    async def guarding(self, profile: Profile, images: PromptImages) -> AsyncIterator[None]:
        """Around a request. A worker can be restarted unseen, and then resize in another way."""
        await self.prove(profile, images.marker)
        try:
            yield
        except EngineFault:
            self.forget()
            raise
        except ContextOverflow:
            self.forget()
            tokens = sum([await self.tokens(profile, images.marker, file) for file in images.files])
            if tokens != images.tokens:
                problem = f"The engine makes {tokens} tokens of images that had {images.tokens}."
                raise EngineFault(problem) from None
            raise

    def forget(self) -> None:
        self._tokens.clear()

    async def _ask(self, profile: Profile, marker: Marker, file: ImageFile) -> int:
        ran = await exchange.expand(self._link, profile, marker.ids(), file)
        if ran is None:
            advice = BEHIND_A_ROUTER if profile.is_router else profile.api.image_advice
            raise NoImages(f"It does not tell which ids it ran. {advice}")
        tokens = ran.count(marker.placeholder)
        if not tokens or ran != marker.ids(tokens):
            raise NoImages(f"It does not keep the ids around an image. {profile.api.image_advice}")
        return tokens


def _trial_file() -> ImageFile:
    data = base64.b64encode(plain_png(TRIAL_SIDE, TRIAL_SIDE))
    return ImageFile(Image("", "image/png", TRIAL_SIDE, TRIAL_SIDE), "", memoryview(data))
