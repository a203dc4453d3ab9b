"""What can go wrong, by name. Only the HTTP layer knows what status each one gets."""


class GatewayError(Exception):
    """The message goes to the caller, so it holds no key and no path of a server."""

    code = "internal_error"
    param: str | None = None
    retry_seconds: int | None = None
    incident: str | None = "internal_error"
    """The cause under which a session records the request. None where there is no open session to do so."""


class InvalidRequest(GatewayError):
    code = "invalid_request"
    incident = "refused"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextOverflow(InvalidRequest):
    code = "context_length_exceeded"
    incident = "context_overflow"

    def __init__(self, tokens: int, limit: int) -> None:
        # Agents know to compact their history by this exact wording.
        super().__init__(
            f"prompt is too long: {tokens} tokens > {limit} maximum. "
            f"This model's maximum context length is {limit} tokens",
            "messages",
        )


class UnsupportedSampling(InvalidRequest):
    """The engine is set up to give wrong logprobs for it, so the policy does not pay for it."""

    code = "unsupported_sampling"
    incident = "mismatch"


class SessionFull(InvalidRequest):
    code = "session_limit_exceeded"


class TooManyTurns(InvalidRequest):
    code = "max_turns_exceeded"
    incident = "max_turns"

    def __init__(self, limit: int) -> None:
        super().__init__(f"The session has used its {limit} turns (max_turns).")


class Unauthorized(GatewayError):
    code = "invalid_api_key"
    incident = None


class WrongKey(Unauthorized):
    def __init__(self) -> None:
        super().__init__(
            "Send the api_key that POST /sessions gave for this session, "
            "as a Bearer token, in x-api-key or, on Gemini's routes, in x-goog-api-key."
        )


class NotFound(GatewayError):
    code = "not_found"
    incident = None


class WrongMethod(GatewayError):
    code = "method_not_allowed"


class UnknownSession(NotFound):
    code = "session_not_found"

    def __init__(self) -> None:
        super().__init__("No such session: it has expired, was deleted or was never made. Create a new one.")


class SessionClosed(GatewayError):
    code = "session_closed"
    incident = None

    def __init__(self, status: str) -> None:
        super().__init__(f"The session was {status}. Create a new one.")


class Conflict(GatewayError):
    code = "conflict"
    incident = "mismatch"


class UnknownAdapter(Conflict):
    """The trainer's set-up is at fault, so the policy does not pay for it."""

    code = "adapter_not_found"

    def __init__(self, name: str, remedy: str = "Load it under that name") -> None:
        super().__init__(f"The engine has no adapter named {name!r}. {remedy}.")


class CannotRecord(Conflict):
    """A worker does not give what the session's `record` names. The policy does not pay for that."""

    code = "cannot_record"

    def __init__(self, name: str, remedy: str) -> None:
        super().__init__(f"The engine cannot record `{name}`. {remedy}.")


class NoImages(Conflict):
    """A worker cannot be shown to run exactly our ids around an image."""

    def __init__(self, remedy: str) -> None:
        super().__init__(f"The engine takes no images. {remedy}.")


class Unlabelled(Conflict):
    """A worker does not say which weights sampled, so they cannot be held to those that a session expects."""

    def __init__(self, expected: str) -> None:
        super().__init__(
            f"The session expects the weights {expected!r}, and the engine does not label its tokens. "
            "Leave `weight_version` out, or upgrade the engine."
        )


class BodyTooLarge(GatewayError):
    code = "body_too_large"
    incident = "refused"

    def __init__(self, limit: int) -> None:
        super().__init__(f"The request body is over the limit of {limit} bytes.")


class BodyTooSlow(GatewayError):
    code = "body_too_slow"
    incident = "refused"
    retry_seconds = 1


class Busy(GatewayError):
    code = "too_many_requests"
    incident = "capacity"
    retry_seconds = 1


class Flood(Busy):
    """The session's own requests have taken the room."""

    incident = "flood"


class Unavailable(GatewayError):
    """The engine or the store cannot serve now; the same request may work later."""

    code = "unavailable"
    incident = "engine"
    retry_seconds = 1


class EngineBusy(Unavailable):
    """The engine is ready, and says that it has no room."""


class FallenBack(Unavailable):
    """A worker has older weights than the session expects."""


class StoreUnavailable(Unavailable):
    incident = "store"


class EngineFault(GatewayError):
    """The engine answered with something that must not be trained on."""

    code = "engine_fault"
    incident = "engine"


class Breakdown(EngineFault):
    """Its sampling met a NaN. Unlike with other faults, the tokens of its earlier events are sound."""


class StartupError(Exception):
    """A command cannot start. The message is one line that says what to do."""
