"""A scripted engine that takes images as SGLang does, and a model's folder to match."""

import base64
import json
from functools import cache
from io import BytesIO
from pathlib import Path

from PIL import Image
from tokenizers import Tokenizer

from tools.support.models import TEMPLATES, model_folder
from tools.support.scripted_engine import ScriptedEngine

PLACEHOLDER = "<|image_pad|>"
TOKEN_SIDE = 32
# Enough base64 for the header of a PNG.
HEADER_CHARS = 4096


@cache
def placeholder_id(like="qwen3_vl"):
    return Tokenizer.from_file(str(model_folder(like) / "tokenizer.json")).token_to_id(PLACEHOLDER)


def vision_folder(folder, like="qwen3_vl", template=None, **config):
    """Fills `folder` with the tokenizer and template of `like`, and a config that names its placeholder."""
    files = {file.name: file for file in model_folder(like).iterdir() if file.name != "config.json"}
    files["chat_template.jinja"] = TEMPLATES / f"{template or like}.jinja"
    for name, file in files.items():
        (Path(folder) / name).symlink_to(file)
    config |= {"vision_config": {"depth": 2}, "image_token_id": placeholder_id(like)}
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return str(folder)


def files_of(exchange):
    return [base64.b64decode(url.partition(",")[2]) for url in exchange.body.get("image_data", ())]


class VisionEngine(ScriptedEngine):
    """An exchange's `prompt` has its images expanded: a token for each square of `token_side` pixels."""

    def __init__(self, placeholder, *, token_side=TOKEN_SIDE, retokenize=None, **options):
        """`retokenize(ids)` changes a prompt that has images, in spite of the flag."""
        super().__init__(**{"server_info": {"enable_token_space_processor": True}} | options)
        self.placeholder, self.token_side, self.retokenize = placeholder, token_side, retokenize

    @property
    def turns(self):
        """The log, less the questions about images."""
        return [exchange for exchange in self.log if self.budget_of(exchange)]

    def exchange_of(self, body, headers):
        exchange, urls = super().exchange_of(body, headers), body.get("image_data")
        if urls and exchange.prompt.count(self.placeholder) == len(urls):
            counts, prompt = map(self._tokens, urls), []
            for token in self.retokenize(exchange.prompt) if self.retokenize else exchange.prompt:
                prompt += [token] * (next(counts) if token == self.placeholder else 1)
            exchange.prompt = prompt
        return exchange

    def problem_with(self, exchange):
        urls, found = exchange.body.get("image_data"), exchange.body["input_ids"].count(self.placeholder)
        if urls and found != len(urls):
            return f"Found {found} placeholders, but received {len(urls)} images"
        return super().problem_with(exchange)

    def event_of(self, exchange, reply, start):
        event = super().event_of(exchange, reply, start)
        if exchange.body.get("return_prompt_token_ids"):
            event["prompt_token_ids"] = exchange.prompt
        return event

    def _tokens(self, url):
        header, _, data = url.partition(",")
        assert header.startswith("data:image/")
        head = data[:HEADER_CHARS] if "png" in header else data
        width, height = Image.open(BytesIO(base64.b64decode(head))).size
        return max(1, width // self.token_side) * max(1, height // self.token_side)
