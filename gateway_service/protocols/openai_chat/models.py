"""The list of models, with the fields of both OpenAI's and Anthropic's, which share a route."""

from msgspec.json import encode


def models_body(model: str, context_length: int) -> bytes:
    openai = {"object": "model", "created": 0, "owned_by": "rollout-gateway", "max_model_len": context_length}
    anthropic = {
        "type": "model",
        "created_at": "1970-01-01T00:00:00Z",
        "display_name": model,
        "lifecycle": "active",
        "max_input_tokens": context_length,
    }
    entry = {"id": model, **openai, **anthropic}
    return encode({"object": "list", "data": [entry], "has_more": False, "first_id": model, "last_id": model})
