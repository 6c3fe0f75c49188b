"""Distinguish the forwarded request from a proxy's auxiliary requests, such as moderation, mirrors and token counts.

When a request arrives, only its similarity to the client's request can decide whether it gets the scripted reply.
Afterwards there is better evidence: the forwarded request is the one whose response the client received. If that one
was misclassified, the proxy rewrites a required field. The field is then no longer required, and the example is rerun.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from thinkcheck.common.text import escape_text, format_value, truncate_text
from thinkcheck.strategies.checks.proxy.upstream import Response, UpstreamRequest, parse_json_object
from thinkcheck.strategies.checks.results import Inconclusive
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.request import Request

# The fields by which two requests are compared.
type Fingerprint = JSON

# A shorter string could occur in the client's response by chance.
_MIN_MATCH_LENGTH = 8
# The number of requests by which a background mirror may lag.
_MAX_MIRROR_LAG = 4


class _Candidate(NamedTuple):
    upstream: UpstreamRequest
    fingerprint: Fingerprint
    # The fields of `fingerprint` that equal those of the client's request.
    matching_fields: set[str]
    # The result of `_score_response_match`.
    response_score: int
    # False if it is a copy of a recently forwarded request.
    is_new: bool

    @property
    def rank(self) -> tuple[int, int, bool]:
        return self.response_score, len(self.matching_fields), self.is_new

    @property
    def group_key(self) -> str:
        return repr((self.fingerprint["model"], self.fingerprint["max_tokens"]))


class RequestCorrelator:
    """Learns during one check which fields a proxy preserves, and which of its requests are auxiliary."""

    def __init__(self) -> None:
        #: The fields that auxiliary requests rarely preserve, minus those that this proxy has rewritten.
        self.required_fields = frozenset({"model", "max_tokens", "system", "reply_count", "last_words"})
        self._auxiliary_keys: set[str] = set()
        self._recent_fingerprints: deque[Fingerprint] = deque(maxlen=_MAX_MIRROR_LAG)

    def is_match(self, sent: Fingerprint, request: Request) -> bool:
        return self.required_fields <= _find_matching_fields(sent, _fingerprint_request(request))

    def find_forwarded_requests(
        self, sent: Fingerprint, received: Sequence[UpstreamRequest], response: Response
    ) -> list[UpstreamRequest]:
        """Return the request in `received` that produced `response`, preceded by its rejected attempts."""
        # The second part has joined deltas, and normalized string escapes.
        data = response.body + encode_json(response.document or response.streamed_message)
        candidates = [self._create_candidate(sent, item, data) for item in received if not _is_token_count(item)]
        eligible = [item for item in candidates if item.response_score or item.group_key not in self._auxiliary_keys]
        if not eligible:
            return []
        best = max(eligible, key=lambda item: item.rank)
        if not best.response_score and len(self.required_fields - best.matching_fields) > 1:
            raise _create_ambiguity_error(best, "It differs from the sent request, and its response was not returned.")
        for item in eligible:
            if item.rank == best.rank and item.fingerprint != best.fingerprint:
                raise _create_ambiguity_error(item, "Another request matches the sent request equally well.")
        self.required_fields &= best.matching_fields
        rejected_attempts = [
            item
            for item in candidates[: candidates.index(best)]
            if item.upstream.response.status != 200 and self.required_fields <= item.matching_fields
        ]
        for item in rejected_attempts:
            if item.matching_fields < best.matching_fields and best.upstream.response.status == 200:
                raise _create_ambiguity_error(item, "It was rejected, and may be a modified first attempt or a copy.")
        self._auxiliary_keys |= {item.group_key for item in candidates if self.required_fields - item.matching_fields}
        self._auxiliary_keys.discard(best.group_key)
        self._recent_fingerprints.append(best.fingerprint)
        return [item.upstream for item in (*rejected_attempts, best) if not item.matching_fields < best.matching_fields]

    def _create_candidate(self, sent: Fingerprint, upstream: UpstreamRequest, response_data: bytes) -> _Candidate:
        fingerprint, score = _fingerprint_upstream(upstream), _score_response_match(upstream, response_data)
        is_new = fingerprint not in self._recent_fingerprints
        return _Candidate(upstream, fingerprint, _find_matching_fields(sent, fingerprint), score, is_new)


def fingerprint_body(body: JSON, betas: Iterable[str]) -> Fingerprint:
    """Return the fingerprint of a Messages request, which may be malformed."""
    items = body.get("messages")
    messages = [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
    reply_indexes = [index for index, message in enumerate(messages) if message.get("role") == "assistant"]
    return {
        "model": body.get("model"),
        "max_tokens": body.get("max_tokens"),
        "system": _extract_words(body.get("system")),
        "reply_count": len(reply_indexes),
        "last_words": _extract_words(messages[max(reply_indexes, default=-1) + 1 :]),
        "words": _extract_words(messages),
        "signatures": list(_find_strings([messages[index] for index in reply_indexes], "signature", "data")),
        "thinking": body.get("thinking"),
        "stream": bool(body.get("stream")),
        "betas": set(betas),
    }


def _fingerprint_request(request: Request) -> Fingerprint:
    """Return the fingerprint of `request` without the messages and system prompt that its thread supplied."""
    body = {key: getattr(request.body, key) for key in ("model", "max_tokens", "thinking", "stream")}
    body["system"] = None if request.thread_message_count else request.system.blocks
    messages = request.messages[request.thread_message_count :]
    body["messages"] = [{"role": message.role, "content": message.blocks} for message in messages]
    return fingerprint_body(body, request.headers.betas)


def _fingerprint_upstream(upstream: UpstreamRequest) -> Fingerprint:
    if upstream.request:
        return _fingerprint_request(upstream.request)
    return fingerprint_body(parse_json_object(upstream.bodies.body), parse_betas(upstream.bodies.headers))


def parse_betas(headers: Iterable[tuple[str, str]]) -> set[str]:
    values = ",".join(value for name, value in headers if name.lower() == "anthropic-beta")
    return set(map(str.strip, values.split(","))) - {""}


def _find_matching_fields(first: Fingerprint, second: Fingerprint) -> set[str]:
    return {name for name in first if first[name] == second[name]}


def _find_strings(value: object, *keys: str) -> Iterator[str]:
    """Yield the strings under `keys` in messages or blocks, which may be malformed."""
    if isinstance(value, list):
        for item in value:
            yield from _find_strings(item, *keys)
    elif isinstance(value, dict):
        yield from (value[key] for key in keys if isinstance(value.get(key), str))
        yield from _find_strings(value.get("content"), *keys)


def _extract_words(content: object) -> list[str]:
    return " ".join(_find_strings({"content": content}, "content", "text")).split()


def _is_token_count(upstream: UpstreamRequest) -> bool:
    request = upstream.request
    return request.endpoint == "count" if request else "count" in upstream.record.route.rpartition("/")[2]


def _score_response_match(upstream: UpstreamRequest, response_data: bytes) -> int:
    """Return 3 if `response_data` contains an id from the mock's response, 2 for a signature, 1 for a text, or else 0.

    An id is unique to one response, and a signature to one history. Every scripted reply has the same text.
    """
    message = upstream.parse_reply() or upstream.response.document
    strings_by_score = {
        3: _find_strings(message | {"content": None}, "id", "request_id"),
        2: _find_strings(message, "signature", "data"),
        1: [*_find_strings(message, "text"), *_find_strings(message.get("error"), "message")],
    }
    for score, strings in strings_by_score.items():
        if any(len(text) >= _MIN_MATCH_LENGTH and encode_json(text)[1:-1] in response_data for text in strings):
            return score
    return 0


def describe_request(upstream: UpstreamRequest) -> str:
    fingerprint = _fingerprint_upstream(upstream)
    route = escape_text(truncate_text(upstream.record.route.partition("?")[0]))
    model, text = format_value(fingerprint["model"]), format_value(" ".join(fingerprint["last_words"]))
    return f"POST {route} for {model}, ending in {text}, which got {upstream.response.status}"


def _create_ambiguity_error(candidate: _Candidate, reason: str) -> Inconclusive:
    return Inconclusive(
        f"The proxy sent a request that may be the forwarded conversation: {describe_request(candidate.upstream)}.\n"
        f"{reason} If it is an auxiliary request, disable it or send it to another upstream for this check."
    )
