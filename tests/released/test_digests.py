"""Hashes that sessions store, as the release computes them.

If a digest changes, every open session forks at its next turn. If a fingerprint does, each gets a 409.
"""

import msgspec
import pytest
import redis

from gateway_service.codec import Codec
from gateway_service.core.conversation import Message, ToolCall, Tools
from tests.codec.stock import codec_for, source, stock
from tools.support.gateway import assistant, system, user
from tools.support.models import model_folder

CALLS = (
    ToolCall("call_1", "read", '{"path": "é.txt", "at": [1, 2.50, true, null]}'),
    ToolCall("call_2", "read", "not JSON"),
)
READ = {
    "name": "read",
    "description": "Liest Größen.",
    "parameters": {"type": "object", "required": ["path"]},
}
TOOLS = [{"type": "function", "function": READ}]


@pytest.mark.parametrize(
    ("value", "digest"),
    [
        (Message("system", "Be brief."), "d10743d6acaa7ef4c3f6a789f387bf66"),
        (Message("user", 'Grüße, 世界 🌍\n"quoted"\u2028', name="zoë"), "b621f08212cb7a38dc530e5b742bd50a"),
        (Message("assistant", "", reasoning="Hm.", tool_calls=CALLS), "d9dd96617538cb156d7db1ecf8aec1fa"),
        (Message("tool", "42", tool_call_id="call_1"), "b2583161025da833a7cbc4cc3e37c0ae"),
        (Tools(), "7ebb3c7c2a87b1a2f8a7ed729ecb040d"),
        (Tools(TOOLS), "b49b69ac4a03fc38921d7d04b896e2b4"),
    ],
)
def test_the_digest_of_a_message_or_of_tools(value, digest):
    assert value.digest.hex() == digest


async def test_the_request_chain(released, current, redis_url):
    for replica in (released, current):
        session = await replica.session(template_kwargs={"enable_thinking": False})
        replica.say("Gut.")
        await session.chat([system("Be brief."), user("Grüße"), assistant("Hallo"), user("🌍?")], tools=TOOLS)
        with redis.Redis.from_url(redis_url) as client:
            turn = msgspec.msgpack.decode(client.hget(f"rollout-gateway:session:{session.session_id}", "1"))
        assert turn["request"].hex() == "8ff926f68d89664973001b22589b59fe"


@pytest.mark.parametrize(
    ("options", "fingerprint"),
    [
        ({}, "b417ee5778b3d9f53405dd191b6d4cef"),
        ({"escape_special_tokens": False}, "e211cd5500de4e1fd8b639763ae4d256"),
        ({"reply_format": "qwen_xml+think"}, "7ccfed82768e2bc3a08adb48eb7e5fba"),
    ],
)
def test_the_fingerprint_of_smollm2(options, fingerprint):
    assert Codec.load(str(model_folder("smollm2")), **options).fingerprint == fingerprint


@pytest.mark.parametrize(
    ("template", "reply_format", "fingerprint"),
    [
        ("qwen2_5", "hermes", "2590a535aa8584f94b8b30ebaced4e27"),
        ("qwen3", "hermes+think", "41d8cfff8f3050f790a20aa646027675"),
        ("qwen3_coder", "qwen_xml", "1511c2aa71584535307b235e23bb08d8"),
        ("qwen3_6", "qwen_xml+think", "ec0ae1ccc94e9d28033f211e1dfe22a3"),
        ("glm4moe", "glm+think", "26a1ae90c4926f00d7556d6e0a4b9054"),
        ("llama3_1", "llama3", "dcd0e5b403932e00d63bc22387de72e4"),
        ("deepseekv3_v4", "deepseek", "04058c4ef0fbaaf11b67e5b6c831883c"),
        ("deepseekv3", "deepseek+think", "e64f9edc816add74b489fec248e03928"),
        ("deepseekv4_1_flash", "dsml+think", "6817d4cb664f2eed46448fbc20203d70"),
        ("mistral_large_4", "mistral+bracket_think", "3e7640403504b18a34a326b9cd95b398"),
        ("gemma4", "gemma+thought_channel", "223e08711b5fd5fc19c4668579a11c46"),
        ("olmo3_instruct", "olmo", "4e31c2987fd54c2e87de22ddb5f596a0"),
        ("lfm2_v2", "pythonic", "454204f721640e7ad6c91d7ed1e4e437"),
        ("lfm2_2_5_v3", "pythonic+think", "d006feb6fa4d9b6f6deaf99552fd71ab"),
        ("lfm2_2_5", "pythonic_raw+think", "11abe4e8863c95322e78ffeea0b3022d"),
        ("gptoss", "harmony", "51c754045970f3b39f1fa9815224abba"),
        ("muse_spark", "muse", "4f91cdccf07cd07c0a212d5cca5085fc"),
        ("inkling", "inkling", "d6a247dbcefbf8b9af17f8513dafa0f3"),
    ],
)
def test_the_fingerprint_of_each_reply_format(template, reply_format, fingerprint):
    """These codecs have no tokenizer.json, whose bytes would depend on the library that wrote it."""
    assert (stock(template).reply_format, stock(template).fingerprint) == (reply_format, fingerprint)


def test_the_fingerprint_of_a_format_that_the_model_declares():
    calls = {"open": "<act>", "close": "</act>", "repeats": True, "content": "json"}
    fields = {"tool_calls": calls | {"transform": {"function": "{content}"}}, "content": {"content": "text"}}
    codec = codec_for(
        source("qwen3").replace("tool_call>", "act>").replace("think>", "ponder>"),
        response_template={"start_anchor": "<|im_start|>assistant\n", "fields": fields},
    )
    assert codec.reply_format == "response_template+own_markers"
    assert codec.fingerprint == "a1d495f95d9b6b4a7028b8be820194a3"
