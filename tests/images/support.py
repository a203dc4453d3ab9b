import base64
import io

from PIL import Image

from tests.engines.tiny_vision import data_url
from tests.protocols.clients import Chat, Gemini, Messages


def blank(size, kind="PNG", mode="1", colour=0, **options):
    file = io.BytesIO()
    Image.new(mode, size, colour).save(file, kind, **options)
    return file.getvalue()


def image(file, client=Chat):
    if client is Messages:
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
        return {"type": "image", "source": source}
    if client is Gemini:
        return {"inlineData": {"mimeType": "image/png", "data": base64.urlsafe_b64encode(file).decode()}}
    return linked(data_url(file), client)


def linked(url, client=Chat):
    if client is Messages:
        return {"type": "image", "source": {"type": "url", "url": url}}
    if client is Gemini:
        return {"fileData": {"mimeType": "image/png", "fileUri": url}}
    if client is Chat:
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "input_image", "image_url": url}


def text(words, client=Chat):
    return client.text(words)


def assert_is_what_the_engine_ran(row, exchange, files, placeholder):
    ids, mask = row.prompt_ids + row.response_ids, [0] * len(row.prompt_ids) + row.response_mask
    assert ids == exchange.prompt + exchange.ids
    assert [one.data for one in row.images] == files
    assert exchange.body["image_data"] == [data_url(one.data, one.media_type) for one in row.images]
    filled = [at for one in row.images for at in range(one.start, one.end)]
    assert filled == [at for at, token in enumerate(ids) if token == placeholder]
    assert not any(mask[at] for at in filled)
