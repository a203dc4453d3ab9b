"""What a vision model's codec knows of images."""

from collections.abc import Sequence

from gateway_service.codec.strings import any_of
from gateway_service.codec.template.capabilities import Capabilities
from gateway_service.codec.template.images import TEXT_ONLY, probe_images
from gateway_service.codec.template.jinja import Template
from gateway_service.codec.tokens.tokenizer import Tokenizer
from gateway_service.core.images import Marker


class Vision:
    """For a text-only model, it has no placeholders and no marker."""

    def __init__(
        self,
        placeholder_ids: Sequence[int],
        template: Template,
        capabilities: Capabilities,
        tokenizer: Tokenizer,
    ) -> None:
        self.placeholder_ids = frozenset(placeholder_ids)
        self._tokenizer = tokenizer
        # Only a control token can be told from its spelling.
        texts = {token: text for text, token in tokenizer.control_ids.items() if token in placeholder_ids}
        self._spellings = any_of(texts.values())
        self.support = TEXT_ONLY
        self.marker: Marker | None = None
        """None where the template cannot show an image."""
        if placeholder_ids and placeholder_ids[0] in texts:
            self.support = probe_images(template, capabilities, texts[placeholder_ids[0]])
        if self.support.marker:
            before, _, after = self.support.marker.partition(self.support.placeholder)
            letters = [token for letter in "image" for token in tokenizer.encode(letter, inside=True)]
            self.marker = Marker(
                letters + tokenizer.encode(before, inside=True),
                placeholder_ids[0],
                tokenizer.encode(after, inside=True) + letters,
            )

    def escape(self, text: str) -> str:
        """Even where other special tokens are let through: the engine would look for this one's image."""
        if not self.placeholder_ids:
            return text
        return self._spellings.sub(lambda spelled: self._tokenizer.escape(spelled[0]), text)
