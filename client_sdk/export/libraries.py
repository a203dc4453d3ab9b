"""What exports and hooks import only when they are used, and how to get each."""

from contextlib import AbstractContextManager

from client_sdk.optional import needing

REMEDIES = {
    "pillow": "Run: pip install pillow",
    "torch": "Run: pip install torch",
    "transformers": "Run: pip install transformers",
    "trl": "Run: pip install trl",
    "verl": "Use verl's environment, or run: pip install verl",
    "transfer_queue": "Use verl's environment, or run: pip install verl TransferQueue",
    "slime": "Use slime's environment, or in its checkout run: pip install -e .",
    "miles": "Use miles' environment, or in its checkout run: pip install -e .",
}


def importing(library: str, feature: str) -> AbstractContextManager[None]:
    return needing(feature, REMEDIES[library])
