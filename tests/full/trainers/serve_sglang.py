"""Prints the URL of a real SGLang, and serves until its input ends. Takes a version, a model and flags."""

import sys

from tests.full.sglang.servers import WITH_LORA, sglang

if __name__ == "__main__":
    version, model, *flags = sys.argv[1:]
    with sglang(*WITH_LORA.split(), *flags, version=version, model=model) as url:
        print(url, flush=True)
        sys.stdin.read()
