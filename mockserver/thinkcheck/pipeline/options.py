"""The options that decide how a request is checked, including the account of each API key (B57, B97-B99)."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import Any, Literal, NamedTuple, get_args

import msgspec

from thinkcheck.binding.check import PASSTHROUGH_PREFIX, Account, EnforcementMode
from thinkcheck.common.config_validation import suggest_name
from thinkcheck.common.text import escape_text, truncate_text
from thinkcheck.findings.causes import NOTES, check_allowed
from thinkcheck.wire.headers import RequestHeaders, digest_key
from thinkcheck.wire.models import MODELS, ModelRegistry, is_listed
from thinkcheck.wire.schema import McpTool

Accounts = Mapping[str, str | Mapping[str, Any]]

_ENFORCED_FROM = date(2026, 8, 31)


class _AccountEntry(msgspec.Struct, forbid_unknown_fields=True):
    name: str = "default"
    # Accounts with the same parent are linked, to each other and to it.
    parent: str | None = None
    created: date | None = None
    end_user: str = ""


class _UserProfile(msgspec.Struct, forbid_unknown_fields=True):
    access_type: Literal["application", "passthrough"]


class AccountTable(NamedTuple):
    by_key_digest: dict[bytes, Account]
    passthrough_profile_ids: frozenset[str]

    def get_account(self, headers: RequestHeaders, default: Account) -> Account:
        account = self.by_key_digest.get(headers.key_digest, default)
        if headers.passthrough_profile_id:
            return account._replace(end_user=PASSTHROUGH_PREFIX + headers.passthrough_profile_id)
        return account


def parse_accounts(accounts: Accounts, enforcement_mode: EnforcementMode) -> AccountTable:
    """Parse the `accounts` setting. `enforcement_mode` applies to an account without a `created` date."""
    by_key_digest, passthrough_profile_ids = {}, set()
    for number, (key, value) in enumerate(accounts.items(), 1):
        try:
            key_digest = digest_key(key)
            if isinstance(value, Mapping) and "access_type" in value:
                if msgspec.convert(value, _UserProfile).access_type == "passthrough":
                    passthrough_profile_ids.add(key)
            else:
                by_key_digest[key_digest] = _parse_account(value, enforcement_mode)
        except (msgspec.ValidationError, TypeError, AttributeError) as error:
            # The entry is identified by number, since its key may be a real credential.
            raise ValueError(
                f"Entry {number} of `accounts` must map a key to a name or an account, "
                f"or a user profile id to its `access_type`: {error}"
            ) from None
    return AccountTable(by_key_digest, frozenset(passthrough_profile_ids))


def _parse_account(value: str | Mapping[str, Any], enforcement_mode: EnforcementMode) -> Account:
    if isinstance(value, str):
        return Account(value, enforcement_mode)
    if isinstance(created := value.get("created"), datetime):
        value = {**value, "created": (created.astimezone(UTC) if created.tzinfo else created).date()}
    entry = msgspec.convert(value, _AccountEntry)
    if entry.created:
        enforcement_mode = "allow" if entry.created < _ENFORCED_FROM else "enforce"
    return Account(entry.parent or entry.name, enforcement_mode, entry.end_user)


def convert_names(option: str, names: object) -> tuple[str, ...]:
    """Return `names` as a tuple. As a collection, a single string would match its own substrings."""
    converted = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    for name in converted:
        if not isinstance(name, str):
            raise _build_type_error(option, "contain only strings", name)
    return converted


def _build_type_error(option: str, requirement: str, value: object) -> TypeError:
    # The value of these options may be or contain a credential.
    is_secret = option in ("api_keys", "accounts", "urls")
    actual = f"a value of type {type(value).__name__}" if is_secret else escape_text(truncate_text(repr(value)))
    return TypeError(f"`{option}` must {requirement}; got {actual}.")


@dataclass(kw_only=True, eq=False, repr=False)
class PipelineOptions:
    #: What a failed prefix check does when the request leaves `prefix_mismatch_behavior` unset.
    account: EnforcementMode = "enforce"
    #: Kinds and causes of findings that do not fail a check.
    allow: Collection[str] = ()
    #: Notes that fail a check, such as "cache-miss".
    fail_on: Collection[str] = ()
    #: The keys that are valid. By default any key is.
    api_keys: Collection[str] | None = None
    #: Model ids to accept besides those that the mock knows, each with the known model that it behaves as.
    models: Mapping[str, str] = field(default_factory=dict)
    #: Beta names to accept besides those that the mock knows.
    betas: Collection[str] = ()
    #: Reject an unknown beta, as the API does, instead of noting it.
    strict_betas: bool = False
    #: Send the API's unpublished `anthropic-thinking-prefix-mismatch` header.
    mismatch_header: bool = True
    #: The account of each API key: its name, or a dict of `name`, `parent`, `created` and `end_user`.
    #: A user profile's id maps to a dict of its `access_type`.
    accounts: Accounts = field(default_factory=dict)
    #: The content of each image or document URL, or None if its download fails. A test may change it.
    urls: dict[str, bytes | str | None] = field(default_factory=dict)
    #: The tools that each MCP server lists, by the server's name. A test may change it.
    mcp_tools: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    #: The ids of files that exist without having been uploaded to the mock; `"*"` for any.
    files: Collection[str] = ()
    #: Compact, and clear tool results, from this many input tokens on, whatever trigger the request sets.
    trigger_tokens: int | None = None

    def __post_init__(self) -> None:
        for option in ("allow", "fail_on", "api_keys", "betas", "files"):
            if (names := getattr(self, option)) is not None:
                setattr(self, option, convert_names(option, names))
        check_allowed(self.allow)
        for name in self.fail_on:
            if name not in NOTES:
                raise ValueError(f"`fail_on` must contain names of notes; got {name!r}. {suggest_name(name, NOTES)}")
        if self.account not in get_args(EnforcementMode):
            modes = ", ".join(get_args(EnforcementMode))
            raise ValueError(f"`account` must be one of {modes}; got {self.account!r}.")
        for option in ("strict_betas", "mismatch_header"):
            if not isinstance(value := getattr(self, option), bool):
                raise _build_type_error(option, "be true or false", value)
        if self.trigger_tokens is not None and (type(self.trigger_tokens) is not int or self.trigger_tokens < 0):
            raise ValueError(f"`trigger_tokens` must be a non-negative integer; got {self.trigger_tokens!r}.")
        self._validate_tables()
        self.model_registry = ModelRegistry(self.models)
        # The account of every key that `accounts` does not list.
        self.default_account = Account(enforcement_mode=self.account)

    def _validate_tables(self) -> None:
        for option in ("models", "accounts", "urls", "mcp_tools"):
            if not isinstance(value := getattr(self, option), Mapping):
                raise _build_type_error(option, "be a dict", value)
        # A pytest marker passes the same dict to every test.
        self.urls = dict(self.urls)
        self.account_table = parse_accounts(self.accounts, self.account)
        for url, content in self.urls.items():
            if not (isinstance(url, str) and isinstance(content, bytes | str | None)):
                raise _build_type_error("urls", "map strings to bytes or None", content if type(url) is str else url)
        try:
            msgspec.convert(self.mcp_tools, dict[str, list[McpTool]])
        except msgspec.ValidationError as error:
            raise ValueError(f"`mcp_tools` must map each server's name to a list of tools: {error}") from None
        self.mcp_tools = {server: list(tools) for server, tools in self.mcp_tools.items()}
        for alias, model in self.models.items():
            if is_listed(alias):
                raise ValueError(f"`models` cannot redefine {alias}, which the mock knows.")
            if not (isinstance(model, str) and is_listed(model)):
                suggestion = suggest_name(str(model), MODELS)
                raise ValueError(f"`models` maps {alias!r} to the unknown model {model!r}. {suggestion}")
