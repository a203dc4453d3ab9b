"""A model from the hub or a folder, in float32."""

from typing import Any

import torch
import transformers

from gateway_service.errors import StartupError


def load_model(name: str) -> Any:
    model = _load(transformers.AutoModelForCausalLM, name, dtype=torch.float32, output_loading_info=True)
    network, report = model
    # transformers would fill the gaps with random numbers.
    if missing := report["missing_keys"]:
        raise StartupError(f"The checkpoint {name!r} lacks weights, such as {min(missing)}.")
    return network.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def load_tokenizer(name: str) -> Any:
    return _load(transformers.AutoTokenizer, name)


def _load(kind: Any, name: str, **options: Any) -> Any:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        return kind.from_pretrained(name, **options)
    except Exception as error:  # Each library on the way has errors of its own.
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise StartupError(f"Cannot load the model {name!r} ({cause}). Give a hub id or a folder.") from None
