"""The one table of credential header names, URL parameters, JSON fields and text patterns, and `SecretFilter`.

Cassettes, reports, the journal and logs all take their definition of a credential from here.
"""

import re
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any, NamedTuple

# Replaces a credential in reports, logs and pages.
DISPLAY_PLACEHOLDER = "[credential]"
# Replaces a credential in a stored file.
STORED_PLACEHOLDER = "REDACTED"


class SecretKind(Enum):
    """The category of a sensitive value. Each value is the noun phrase for a report."""

    CREDENTIAL = "a credential"
    COOKIE = "a cookie"
    SESSION_ID = "a session id"
    ACCOUNT_ID = "an account id"


# Gateways define their own headers, so these match any part of a name. The first match decides the kind.
_HEADER_NAMES = {
    SecretKind.COOKIE: "cookie",
    SecretKind.CREDENTIAL: (
        r"auth(?!or\b|ority|enticate\b)|(?<!idempotency-)key(?!word)|token(?!s|-count)|secret|signature|jwt|bearer"
        r"|(?<!allow-)credential|\bpass\b|pass(?:word|wd|phrase|code)|assertion|oidc"
    ),
    SecretKind.SESSION_ID: "session",
    SecretKind.ACCOUNT_ID: "organization|workspace-id|user-project",
}
# URL parameters that always contain a secret.
_SECRET_PARAMETER = (
    r"key|token|auth|authorization|sig|signature|jwt"
    r"|[\w.%-]{0,60}?(?:(?:api|access|subscription)[-_]?key|secret|password)"
    r"|(?:access|auth|api|id|refresh|session|bearer)[-_]?token|x-(?:amz|goog)-(?:signature|credential|security-token)"
)
# URL parameters that contain a secret if the value is long. Azure Functions and OAuth send one as `code`.
_LIKELY_SECRET_PARAMETER = (
    r"code|(?![\w.-]{0,30}?(?:page|pagination|next|continuation|idempotency))"
    r"[\w.-]{0,30}?(?:sig|signature|token|key|credential|hmac)"
)
_MIN_LIKELY_SECRET_LENGTH = 16
# Fields of the Messages API that contain a secret.
_API_SECRET_FIELDS = ("authorization_token", "fallback_credit_token")
# The same, and the fields with which a cloud SDK obtains a token.
SECRET_FIELDS = frozenset(
    {"access_token", "refresh_token", "id_token", "subject_token", "accessToken", "client_secret", "api_key"}
    | {"assertion", "client_assertion", "private_key", "SecretAccessKey", "Token", *_API_SECRET_FIELDS}
)
_FIELD_VALUE = r"[\w+/=.~%:-]{20,}"

_PARAMETER_START = r"(?:[?&#]|&amp;|\\u0026|%3F|%26)"
# A value that starts with a bracket or `$` is a template variable, and does not match.
_PARAMETER_VALUE = rf"(?:=|%3D)(?!{STORED_PLACEHOLDER})(?P<secret>[^\s&#\"'`\\<>()\[\]{{}}$]"


class _PatternGroup(NamedTuple):
    # Every match contains one of these substrings. A substring search is many times faster than `pattern`.
    hints: tuple[str, ...]
    # The credential is the group `secret` if there is one, and otherwise the whole match.
    source: str

    @property
    def pattern(self) -> re.Pattern[str]:
        """Compiled on first use, since most processes need few of them."""
        return re.compile(self.source)


def _build_group(patterns: dict[str, str]) -> _PatternGroup:
    return _PatternGroup(tuple(patterns), "|".join(patterns.values()))


# A cassette stores a digest of each match, so changing what a group matches, or the order of the groups, would make
# stored cassettes miss. Append a group to `EXTENDED_PATTERNS` instead. A user's patterns apply between the two tuples.
BASE_PATTERNS = (
    _build_group(
        {
            "sk-ant-": r"sk-ant-[\w-]{8,}",
            "KIA": r"\bAKIA[A-Z0-9]{16}\b",
            "SIA": r"\bASIA[A-Z0-9]{16}\b",
            "ya29.": r"\bya29\.[\w.-]{20,}",
            "AIza": r"\bAIza[\w-]{35}\b",
            "ABSK": r"\bABSK[A-Za-z0-9+/]{60,}=*",
            "bedrock-api-key-": r"bedrock-api-key-[A-Za-z0-9+/]{20,}=*",
            "Bearer ": r"(?<=Bearer )[\w.~+/-]{20,}=*",
            "X-Amz-": r"(?:(?<=X-Amz-Signature=)|(?<=X-Amz-Security-Token=))[\w%+/=-]{16,}",
            "<Se": r"(?:(?<=<SecretAccessKey>)|(?<=<SessionToken>))[\w+/=]{16,}",
            "://": r"(?<=://)[^\s/?#@:\"\\]{0,200}:[^\s/?#@\"\\]{1,200}(?=@)",
            "PRIVATE KEY-": r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]{40,}-----END [A-Z ]*PRIVATE KEY-----",
        }
    ),
)
EXTENDED_PATTERNS = (
    *(
        _build_group({hint: pattern})
        for hint, pattern in {
            # A private key that is truncated or has PEM headers.
            "PRIVATE KEY": (
                r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?s:.){0,200}?"
                r"(?:[A-Za-z0-9+/=]{40,}+(?:\s|\\[rn])*+)++[A-Za-z0-9+/=]*"
            ),
            # A token as the user name of a URL.
            "@": rf"://(?!{STORED_PLACEHOLDER})(?P<secret>[\w.~%+-]{{16,500}})@",
            # OpenAI, OpenRouter and LiteLLM keys.
            "sk-": r"sk-(?<![\w-]sk-)(?:(?:proj|svcacct|admin|or-v1)-[\w-]{32,}|[A-Za-z0-9]{20,})",
            "gh": r"gh(?<!\wgh)[pousr]_[A-Za-z0-9]{36,}",
            "github_pat_": r"github_pat_\w{40,}",
            "xox": r"xox[abeprs]-\d[\w-]{20,}",
            "k_live_": r"[sr]k_live_[A-Za-z0-9]{20,}",
            ".eyJ": r"eyJ(?<![\w-]eyJ)[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{16,}",
            "AccountKey=": r"AccountKey=(?P<secret>[A-Za-z0-9+/]{40,}=*)",
        }.items()
    ),
    _PatternGroup(
        tuple(f'"{name}' for name in sorted(SECRET_FIELDS)),
        rf'"(?:{"|".join(sorted(SECRET_FIELDS))})\\?": ?\\?"(?!{STORED_PLACEHOLDER})(?P<secret>{_FIELD_VALUE})',
    ),
    *(
        _PatternGroup(
            ("?", "&", "#", "\\u0026", "%3D"),
            rf"{_PARAMETER_START}(?i:{names}){_PARAMETER_VALUE}{{{min_length},}})",
        )
        for names, min_length in ((_SECRET_PARAMETER, 6), (_LIKELY_SECRET_PARAMETER, _MIN_LIKELY_SECRET_LENGTH))
    ),
)

_SCHEME = re.compile(r"(?i)\A(?:bearer|basic|token) +")
# The closing quote is optional, since a body may be truncated.
_SECRET_FIELD_IN_JSON = re.compile(rb'("(?:%b)"\s*:\s*")[^"\\]*(?:\\.[^"\\]*)*' % "|".join(_API_SECRET_FIELDS).encode())
_URL_FIELD_IN_JSON = re.compile(rb'"url"\s*:\s*"[^"]*')
_DUMMY_VALUE = re.compile(
    r"(?i)redact|filter|scrub|dummy|fake|mock|test|example|placeholder|hidden|removed|your|invalid|x{4}|\*{3}|0{8}|[<\[{$]"
)
_MAX_KNOWN_SECRETS, _MAX_CLASSIFIED_HEADERS = 32, 512
_MIN_FRAGMENT_LENGTH = 8
_TRUNCATED_TOKEN = re.compile(
    rf'(?<=…)[^\s"…]{{{_MIN_FRAGMENT_LENGTH},}}|(?<![^\s"…])[^\s"…]{{{_MIN_FRAGMENT_LENGTH},}}+(?=…)'
)


def classify_header(name: str) -> SecretKind | None:
    """Return the kind of secret that the header `name` contains, or None if it contains none."""
    return next((kind for kind, pattern in _HEADER_NAMES.items() if re.search(pattern, name.lower())), None)


def strip_auth_scheme(header_value: str) -> str:
    return _SCHEME.sub("", header_value)


def is_secret_parameter(name: str, value: str) -> bool:
    """Return True if the URL parameter `name` is certain to be a secret, and so does not select the response."""
    is_authorization_code = name == "code" and len(value) >= _MIN_LIKELY_SECRET_LENGTH
    return is_authorization_code or bool(re.fullmatch(_SECRET_PARAMETER, name, re.IGNORECASE))


def is_secret_field(name: str, value: object) -> bool:
    """Return True if the JSON field `name`, at any depth, contains a secret."""
    if name in _API_SECRET_FIELDS:
        return bool(value)
    return name in SECRET_FIELDS and isinstance(value, str) and bool(re.fullmatch(_FIELD_VALUE, value))


def is_dummy_value(value: str) -> bool:
    """Return True for a recorder's placeholder or a test's dummy key."""
    value = strip_auth_scheme(value)
    # A long random key contains such a word by chance, so only its start is searched.
    return len(value) < 8 or bool(_DUMMY_VALUE.search(value[:32] if len(value) > 64 else value))


def select_patterns(
    text: str, groups: Iterable[_PatternGroup] = (*BASE_PATTERNS, *EXTENDED_PATTERNS)
) -> list[re.Pattern[str]]:
    """Return the patterns of `groups` that can match `text`, in the order in which they apply."""
    return [group.pattern for group in groups if any(map(text.__contains__, group.hints))]


def replace_matches(pattern: re.Pattern[str], replace: Callable[[str], str], text: str) -> str:
    """Replace each credential that `pattern`, from `select_patterns`, finds in `text` with `replace(credential)`."""
    group = pattern.groupindex.get("secret", 0)

    def replace_match(match: re.Match[str]) -> str:
        start, end = match.span(group)
        return text[match.start() : start] + replace(match[group]) + text[end : match.end()]

    return pattern.sub(replace_match, text)


def find_credentials(text: str) -> list[str]:
    """Return the substrings of `text` that match a credential pattern."""
    return [
        match[pattern.groupindex.get("secret", 0)]
        for pattern in select_patterns(text)
        for match in pattern.finditer(text)
    ]


def redact_text(text: str) -> str:
    """Replace everything in `text` that matches a credential pattern."""
    for pattern in select_patterns(text):
        text = replace_matches(pattern, lambda _: DISPLAY_PLACEHOLDER, text)
    return text


def redact_value(value: Any, redact_string: Callable[[str], str] = redact_text) -> Any:
    """Return a copy of the JSON value `value` without secret fields, and with `redact_string` applied."""
    if isinstance(value, str):
        return redact_string(value)
    if isinstance(value, list):
        return [redact_value(item, redact_string) for item in value]
    if isinstance(value, dict):
        return {
            redact_string(key): DISPLAY_PLACEHOLDER if is_secret_field(key, item) else redact_value(item, redact_string)
            for key, item in value.items()
        }
    return value


def redact_request_fields(body: bytes) -> bytes:
    """Redact the token and URL fields of a request body, which need not be valid JSON."""
    body = _SECRET_FIELD_IN_JSON.sub(rb"\1" + DISPLAY_PLACEHOLDER.encode(), body)
    return _URL_FIELD_IN_JSON.sub(lambda field: redact_text(field[0].decode(errors="replace")).encode(), body)


class SecretFilter:
    """Redacts the credentials that a server has received in headers, which may match no pattern.

    One thread may add secrets while others redact.
    """

    def __init__(self) -> None:
        # Least recently seen first. Replaced, never mutated.
        self._secrets: tuple[str, ...] = ()
        self._header_kinds: dict[str, SecretKind | None] = {}

    def add_secret(self, secret: str) -> None:
        """Redact `secret` from now on, unless it is short enough to occur in a text by chance."""
        if len(secret) >= _MIN_LIKELY_SECRET_LENGTH and secret not in self._secrets[-4:]:
            others = (known for known in self._secrets if known != secret)
            self._secrets = (*others, secret)[-_MAX_KNOWN_SECRETS:]

    def redact_headers(self, headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        """Return `headers` without secret values, and add each credential among them to this filter."""
        redacted, kinds = [], self._header_kinds
        for name, value in headers:
            if name not in kinds:
                if len(kinds) >= _MAX_CLASSIFIED_HEADERS:
                    kinds.clear()
                kinds[name] = classify_header(name)
            kind = kinds[name]
            # A SigV4 signature is valid for one request only.
            if kind is SecretKind.CREDENTIAL and not value.startswith("AWS4-"):
                self.add_secret(value.rpartition(" ")[2])
            redacted.append((name, DISPLAY_PLACEHOLDER if kind or "sk-ant-" in value else value))
        return redacted

    def redact_text(self, text: str) -> str:
        """Replace each known secret in `text`, and each part of one that truncation left beside an ellipsis."""
        for secret in sorted(filter(text.__contains__, self._secrets), key=len, reverse=True):
            text = text.replace(secret, DISPLAY_PLACEHOLDER)
        return _TRUNCATED_TOKEN.sub(self._redact_fragment, text) if "…" in text else text

    def _redact_fragment(self, match: re.Match[str]) -> str:
        edges = match[0][:_MIN_FRAGMENT_LENGTH], match[0][-_MIN_FRAGMENT_LENGTH:]
        return DISPLAY_PLACEHOLDER if any(edge in secret for secret in self._secrets for edge in edges) else match[0]

    def redact_value(self, value: Any) -> Any:
        return redact_value(value, self.redact_text)
