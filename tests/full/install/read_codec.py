"""Prints what an environment's codec makes of hard texts: a line of JSON for each model's folder."""

import json
import random
import sys
from hashlib import sha256

from gateway_service.codec import Codec

ALPHABET = [
    *" \n\t\r'sStT12²٣a._é\u0301\xa0\x00\x85\x1c\u2028\u2581\ue000世👩\u180e\U00011de0",
    *["  ", "'ll", "'LL", "the", " License", "word", "two words", "<0x41>", "<unk>"],
    *["<|im_end|>", "<|im_start|>", "<|im_", "<think>", "<turn>", "<end>", "<mask>", "<late>"],
]


def texts():
    rng = random.Random(0)
    yield from ["", " ", "=" * 5000, " " * 5000 + "a", "1" * 5000, "Some words. " * 500]
    for _ in range(600):
        yield "".join(rng.choices(ALPHABET, k=rng.randint(1, 12)))


def read(folder):
    codec = Codec.load(folder)
    tokenizer = codec.tokenizer
    ids = {}
    for text in texts():
        for how, given in {"plain": text, "escaped": tokenizer.escape(text)}.items():
            ids[f"{how} {text!a}"] = [
                tokenizer.encode(given),
                tokenizer.encode(given, inside=True),
                tokenizer.encode_slowly(given),
            ]
    pieces = [codec.token_bytes(token_id) for token_id in range(codec.vocab_size + 10)]
    return ids | {
        "fingerprint": codec.fingerprint,
        "stop ids": codec.stop_ids,
        "control ids": tokenizer.control_ids,
        "vocabulary size": codec.vocab_size,
        "pieces": sha256(repr(pieces).encode()).hexdigest(),
        "fast": tokenizer.is_fast,
    }


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        print(json.dumps(read(folder)))
