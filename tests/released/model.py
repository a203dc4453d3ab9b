"""The model of the recorded files: SmolLM2's tokenizer, with Qwen3's template for reasoning and tools.

A session's fingerprint covers the bytes of tokenizer.json. SmolLM2's is downloaded, while those of the other
test models are written anew by whichever version of `tokenizers` is installed.
"""

from tools.support.models import TEMPLATES

MODEL = "smollm2"
TEMPLATE = TEMPLATES / "qwen3.jinja"
