"""The ways in which a turn can differ from what its agent sent or asked for. The docs explain each."""

from enum import StrEnum, auto


class Note(StrEnum):
    """Records hold the plain names, so that a reader takes a note that it does not know."""

    # Of a protocol
    BILLING_LINE_REMOVED = auto()
    IMAGE_REPLACED = auto()
    HOSTED_TOOL_LEFT_OUT = auto()
    STRICT_NOT_ENFORCED = auto()
    DEFERRED_TOOL_SHOWN = auto()
    TOOL_EXAMPLES_IN_DESCRIPTION = auto()
    NAMESPACE_FLATTENED = auto()
    CUSTOM_TOOL_AS_FUNCTION = auto()
    TOOLS_MOVED_TO_START = auto()
    TOOL_SEARCH_RESULT_AS_TEXT = auto()
    ERROR_FLAG_DROPPED = auto()
    ENCRYPTED_REASONING_DROPPED = auto()
    PREFILL_REASONING_DROPPED = auto()
    CITATIONS_DROPPED = auto()
    OUTPUT_SCHEMA_DROPPED = auto()

    # Of the chat template
    TOOLS_IN_SYSTEM_PROMPT = auto()
    SYSTEM_AS_USER = auto()
    TOOL_RESULT_AS_USER = auto()
    MESSAGES_MERGED = auto()
    ARGUMENTS_WRAPPED = auto()
    TEXT_AS_REASONING = auto()
    RESULTS_REORDERED = auto()
    TEXT_APART_FROM_CALLS = auto()
    CALL_ID_RESHAPED = auto()
    IMAGE_MOVED_TO_USER = auto()

    # Of sampling
    SEED_IGNORED = auto()
    TOOLS_RULED_OUT_BY_SCHEMA = auto()
    SAMPLED_UNDER_GRAMMAR = auto()
    MALFORMED_CALL = auto()
    EXPERTS_RECOMPUTED = auto()
    STRAY_PLACEHOLDER_AS_TEXT = auto()
    WAITED_FOR_ENGINE = auto()
