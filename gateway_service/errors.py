"""What can go wrong, by name. Only the HTTP layer knows what status each one gets."""


class GatewayError(Exception):
    """The message goes to the caller, so it holds no key and no path of a server."""

    code = "internal_error"
    param: str | None = None
    retry_seconds: int | None = None


class InvalidRequest(GatewayError):
    code = "invalid_request"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextOverflow(InvalidRequest):
    code = "context_length_exceeded"

    def __init__(self, tokens: int, limit: int) -> None:
        # Agents know to compact their history by this exact wording.
        super().__init__(
            f"prompt is too long: {tokens} tokens > {limit} maximum. "
            f"This model's maximum context length is {limit} tokens",
            "messages",
        )


class SessionFull(InvalidRequest):
    code = "session_limit_exceeded"


class Unauthorized(GatewayError):
    code = "invalid_api_key"


class NotFound(GatewayError):
    code = "not_found"


class WrongMethod(GatewayError):
    code = "method_not_allowed"


class UnknownSession(NotFound):
    code = "session_not_found"

    def __init__(self) -> None:
        super().__init__("No such session: it has expired, was deleted or was never made. Create a new one.")


class SessionClosed(GatewayError):
    code = "session_closed"

    def __init__(self, status: str) -> None:
        super().__init__(f"The session was {status}. Create a new one.")


class Conflict(GatewayError):
    code = "conflict"


class BodyTooLarge(GatewayError):
    code = "body_too_large"

    def __init__(self, limit: int) -> None:
        super().__init__(f"The request body is over the limit of {limit} bytes.")


class BodyTooSlow(GatewayError):
    code = "body_too_slow"
    retry_seconds = 1


class Busy(GatewayError):
    code = "too_many_requests"
    retry_seconds = 1


class Unavailable(GatewayError):
    """The engine or the store cannot serve now; the same request may work later."""

    code = "unavailable"
    retry_seconds = 1


class EngineFault(GatewayError):
    """The engine answered with something that must not be trained on."""

    code = "engine_fault"


class StartupError(Exception):
    """A command cannot start. The message is one line that says what to do."""
