"""The faults that scripts and scenarios can inject. Field names are the keys of script files."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from thinkcheck.common.text import format_count
from thinkcheck.wire.errors import ERROR_TYPES, ApiError, ErrorTemplate

MAX_SECONDS = 3600
Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Count = Annotated[int, Meta(ge=0)]
BlockType = Literal["thinking", "text", "tool_use"]
FaultName = Literal[
    "rate-limit",
    "server-error",
    "overloaded",
    "stream-error",
    "disconnect",
    "stall",
    "cut-off-text",
    "cut-off-thinking",
]

_DEFAULT_MESSAGES = {429: "Rate limited", 500: "Internal server error", 529: "Overloaded"}


class StreamPosition(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A position in a stream. With neither key, or if the request does not stream, it precedes the response."""

    after_events: Count | None = None
    # Before the last delta of the first block of this type. For thinking, that delta is the signature.
    inside: BlockType | None = None

    def __post_init__(self) -> None:
        if self.after_events is not None and self.inside:
            raise ValueError("`after_events` and `inside` are mutually exclusive")

    @property
    def is_in_stream(self) -> bool:
        return self.after_events is not None or self.inside is not None

    def format_position(self, is_streamed: bool) -> str:
        if not (is_streamed and self.is_in_stream):
            return "before its response"
        if self.inside:
            return f"inside a {self.inside} block"
        return f"after {format_count(self.after_events or 0, 'event')}"


class ScriptedError(StreamPosition, frozen=True, kw_only=True):
    """An error response or, at a position in a stream, an `error` event (A47)."""

    status: int
    message: str | None = None
    # The value of `error.details.error_code`.
    code: str | None = None
    retry_after: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.status not in ERROR_TYPES:
            raise ValueError(f"`status` must be one of {', '.join(map(str, ERROR_TYPES))}, not {self.status}")

    def build_api_error(self) -> ApiError:
        message = self.message or _DEFAULT_MESSAGES.get(self.status, "Scripted error")
        error = ApiError(ErrorTemplate("", message, self.status, self.code), message)
        if self.retry_after is not None or self.status == 429:
            error.headers["retry-after"] = str(1 if self.retry_after is None else self.retry_after)
        if self.retry_after == 0:
            # The official SDKs ignore a delay of zero, and would use their own backoff.
            error.headers["retry-after-ms"] = "1"
        return error


class Stall(StreamPosition, frozen=True, kw_only=True):
    """A period in which nothing is sent. The default exceeds any client's timeout."""

    seconds: Seconds = MAX_SECONDS


class Fault(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    error: ScriptedError | None = None
    disconnect: StreamPosition | None = None
    stall: Stall | None = None
    # End the reply with `max_tokens` inside the first block of this type, or else inside its last block.
    cut_off: BlockType | None = None
    # Seconds to wait before a JSON response, or after the first event of a stream.
    delay: Seconds = 0
    tokens_per_second: Annotated[float, Meta(ge=0.01, le=1e6)] | None = None

    def __post_init__(self) -> None:
        if self.error and self.disconnect:
            raise ValueError("`error` and `disconnect` are mutually exclusive")

    @property
    def truncates_response(self) -> bool:
        """True if the client gets no complete reply, whatever its timeout."""
        return bool(self.error or self.disconnect or self.cut_off)

    @property
    def delays_response(self) -> bool:
        return bool(self.stall or self.delay or self.tokens_per_second)

    def format_description(self, is_streamed: bool) -> str:
        """Return a phrase that completes "the mock ...". It is empty for a mere delay, which needs no recovery."""
        phrases = []
        if self.stall:
            phrases.append(f"stalled {self.stall.format_position(is_streamed)}")
        if self.cut_off:
            phrases.append("truncated its reply with `max_tokens`")
        if self.error and is_streamed and self.error.is_in_stream:
            phrases.append(f"sent a {self.error.status} error {self.error.format_position(is_streamed)}")
        elif self.error:
            phrases.append(f"answered {self.error.status}")
        elif self.disconnect:
            phrases.append(f"disconnected {self.disconnect.format_position(is_streamed)}")
        return ", and ".join(phrases)


def get_named_fault(name: FaultName, after_events: int | None) -> Fault:
    """Return a scenario's fault. `after_events` overrides the position of `stream-error` and `disconnect`."""
    inside: BlockType | None = "thinking" if after_events is None else None
    return {
        "rate-limit": Fault(error=ScriptedError(status=429, retry_after=0)),
        "server-error": Fault(error=ScriptedError(status=500, retry_after=0)),
        "overloaded": Fault(error=ScriptedError(status=529, retry_after=0)),
        "stream-error": Fault(error=ScriptedError(status=529, inside=inside, after_events=after_events)),
        "disconnect": Fault(disconnect=StreamPosition(inside=inside, after_events=after_events)),
        "stall": Fault(stall=Stall(inside="tool_use", seconds=3), disconnect=StreamPosition(inside="tool_use")),
        "cut-off-text": Fault(cut_off="text"),
        "cut-off-thinking": Fault(cut_off="thinking"),
    }[name]
