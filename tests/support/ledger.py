"""Holds rows against what an engine was really asked and really answered."""

from collections import Counter


def assert_exact_and_once(rows, exchanges, dropped=0):
    """`exchanges` are those whose replies were stored."""
    sampled = Counter()
    for exchange in exchanges:
        sampled.update(_tokens(exchange.prompt, exchange.ids, [1] * len(exchange.ids), exchange.logprobs))
    trained = Counter()
    for row in rows:
        assert all(
            mask or not logprob
            for mask, logprob in zip(row.response_mask, row.response_logprobs, strict=True)
        )
        trained.update(_tokens(row.prompt_ids, row.response_ids, row.response_mask, row.response_logprobs))
    assert not trained - sampled, "a trained token was not sampled there, or is trained twice"
    assert (sampled - trained).total() == dropped, "a sampled token is in no row"


def _tokens(prompt, ids, masks, logprobs):
    """Each masked-in token, with a hash of all the ids before it."""
    before = 0
    for token in prompt:
        before = hash((before, token))
    for token, mask, logprob in zip(ids, masks, logprobs, strict=True):
        if mask:
            yield before, token, logprob
        before = hash((before, token))
