"""Read the debug log of Anthropic's Python SDK, which has each request's options and each response's status.

The options are a Python `repr`. It is parsed, and never evaluated.
"""

import ast
import re
from collections.abc import Iterator

from thinkcheck.cassettes.formats.fields import build_interaction
from thinkcheck.cassettes.interaction import ASSUMED_KEY, CassetteError, Interaction

OPTIONS_MARKER = "Request options: {'"

_STRING_OR_OBJECT = re.compile(r"""('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")|<(?:[^<>]|<[^<>]*+>)*+>""")
# The end of an attempt: a response, or a connection error.
_ATTEMPT_END = re.compile(r'HTTP Response: [A-Z]+ \S+ "(\d{3}) |Encountered (?:Exception|httpx2?\.TimeoutException)')
_MAX_BUFFERED_REQUESTS = 64


class SdkLogReader:
    """Pairs requests with statuses. No key links them, so concurrent requests get one only if all got the same."""

    def __init__(self) -> None:
        self._requests: list[tuple[int, Interaction]] = []
        self._statuses: set[int] = set()
        self._in_flight_count = 0

    def read_line(self, line: str, number: int) -> Iterator[tuple[int, Interaction]]:
        """Yield the requests that `line` completes, each with its line number."""
        if (start := line.find(OPTIONS_MARKER)) >= 0:
            self._in_flight_count += 1
            self._requests.append((number, _parse_options(line[line.index("{", start) :])))
            if len(self._requests) > _MAX_BUFFERED_REQUESTS:
                yield from self.flush_requests()
        elif self._in_flight_count and (match := _ATTEMPT_END.search(line)):
            self._in_flight_count -= 1
            self._statuses.add(int(match[1] or 0))
            if not self._in_flight_count:
                yield from self.flush_requests()

    def flush_requests(self) -> Iterator[tuple[int, Interaction]]:
        requests, status = self._requests, 0
        if not self._in_flight_count and len(self._statuses) == 1:
            status = self._statuses.pop()
        # The remaining responses belong to no later request.
        self._requests, self._statuses = [], {0} if self._in_flight_count else set()
        for number, interaction in requests:
            interaction.status = status
            yield number, interaction


def _parse_options(text: str) -> Interaction:
    source = _STRING_OR_OBJECT.sub(lambda match: match[1] or "None", text[: text.rfind("}") + 1])
    try:
        node = ast.parse(source, mode="eval").body
        if not isinstance(node, ast.Dict):
            raise SyntaxError
        options = {
            key.value: ast.literal_eval(value)
            for key, value in zip(node.keys, node.values, strict=True)
            if isinstance(key, ast.Constant) and key.value in ("method", "url", "headers", "json_data")
        }
        headers = {name: value for name, value in (options.get("headers") or {}).items() if value is not None}
    except SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError:
        raise CassetteError("its request options are truncated, or are not Python literals") from None
    # The options lack the client's own headers.
    headers = {"authorization": f"Bearer {ASSUMED_KEY}"} | headers
    interaction = build_interaction(options | {"headers": headers, "json": options.get("json_data")}, {})
    interaction.is_verbatim = True
    return interaction
