"""Parse the credential, API version and betas of a request (A1-A5)."""

import hashlib
import re
from collections.abc import Collection, Container, Iterable
from typing import NamedTuple

from thinkcheck.wire import errors

OLD_VERSION = "2023-06-01"
NEW_VERSION = "2026-10-21"
USER_PROFILE_HEADER = "anthropic-user-profile-id"
# The SDKs' clients for Claude Platform on AWS and Anthropic-managed Google Cloud.
_CLOUD_USER_AGENT = re.compile(r"(?:Async)?Anthropic(?:AWS|GoogleCloud)/", re.IGNORECASE)


class RequestHeaders(NamedTuple):
    # Not the key itself, which must not reach a report.
    key_digest: bytes
    version: str
    betas: frozenset[str]
    # The id of the request's user profile if its `access_type` is `passthrough`, or else "" (B99).
    passthrough_profile_id: str = ""
    # Whether the request is for a cloud platform that uses Anthropic's own routes and formats.
    is_cloud_client: bool = False
    # The id of the request's user profile, of any `access_type`.
    profile_id: str = ""


def digest_key(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def parse_headers(
    headers: Iterable[tuple[str, str]], valid_keys: Collection[str] | None, passthrough_profile_ids: Container[str] = ()
) -> RequestHeaders:
    """Parse `headers`, or raise the API's error. If `valid_keys` is None, any key is valid."""
    api_key = version = None
    bearer = profile_id = ""
    is_cloud_client = False
    betas: set[str] = set()
    for name, value in headers:
        match name.lower():
            case "x-api-key":
                api_key = value
            case "authorization" if value[:7].lower() == "bearer ":
                bearer = value[7:].strip()
            case "anthropic-version":
                version = value
            case "anthropic-beta":
                betas.update(filter(None, map(str.strip, value.split(","))))
            case "anthropic-user-profile-id":
                profile_id = value.encode(errors="replace").decode()
            case "user-agent":
                is_cloud_client = _CLOUD_USER_AGENT.match(value) is not None
    key = api_key or bearer
    if not key:
        raise errors.NO_KEY()
    if valid_keys is not None and key not in valid_keys:
        raise errors.BAD_KEY()
    if version is None:
        raise errors.NO_VERSION()
    if version not in (OLD_VERSION, NEW_VERSION):
        raise errors.BAD_VERSION(version=version.encode(errors="replace").decode())
    beta_names = frozenset([beta.encode(errors="replace").decode() for beta in betas])
    passthrough_profile_id = profile_id if profile_id in passthrough_profile_ids else ""
    return RequestHeaders(digest_key(key), version, beta_names, passthrough_profile_id, is_cloud_client, profile_id)
