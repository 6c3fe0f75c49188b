"""Environment variables that direct every SDK to the mock, and replace real credentials with dummy ones."""

import atexit
import contextlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Mapping
from functools import cache
from urllib.parse import quote

DUMMY_KEY = "thinkcheck-dummy-key"
TOKEN_PATH = "/_thinkcheck/token"

_TOKEN_LIFETIME_SECONDS = 24 * 3600


def create_dummy_token() -> dict[str, object]:
    """Return a token response that is valid for both OAuth and an Azure managed identity."""
    expiry = {"expires_in": _TOKEN_LIFETIME_SECONDS, "expires_on": str(int(time.time()) + _TOKEN_LIFETIME_SECONDS)}
    return {"access_token": DUMMY_KEY, "token_type": "Bearer", **expiry}


def _write_google_credentials(url: str) -> str:
    """Write a credentials file whose token endpoint is the mock at `url`, and return its path.

    This is Google's only credential type that has a configurable token endpoint and needs no private key.
    """
    credentials = {
        "type": "external_account_authorized_user",
        "token_url": url + TOKEN_PATH,
        # It names no workforce pool, so the library has no access boundary to look up.
        "audience": "thinkcheck",
        **dict.fromkeys(("client_id", "client_secret", "refresh_token"), DUMMY_KEY),
    }
    try:
        path = os.path.join(_get_temporary_directory(), f"{quote(url, safe='')[-200:]}.json")
        with contextlib.suppress(FileExistsError), open(path, "x", encoding="ascii") as file:
            file.write(json.dumps(credentials))
    except OSError:
        return os.devnull  # Google's libraries then raise an error, and try no other credentials.
    return path


@cache
def _get_temporary_directory() -> str:
    directory = tempfile.mkdtemp(prefix="thinkcheck-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


# Each variable that names a base URL, with the path of the real base URL.
_BASE_PATHS = {
    "ANTHROPIC_BASE_URL": "",
    "ANTHROPIC_API_URL": "",
    "ANTHROPIC_API_BASE": "",
    "ANTHROPIC_AWS_BASE_URL": "",
    "ANTHROPIC_BEDROCK_BASE_URL": "",
    "ANTHROPIC_BEDROCK_MANTLE_BASE_URL": "/anthropic",
    "ANTHROPIC_GOOGLE_CLOUD_BASE_URL": "",
    "ANTHROPIC_VERTEX_BASE_URL": "/v1",
    "ANTHROPIC_FOUNDRY_BASE_URL": "/anthropic",
    "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": "",
    "AWS_BEDROCK_RUNTIME_ENDPOINT": "",
}
_DUMMY_CREDENTIALS = {
    "ANTHROPIC_API_KEY": DUMMY_KEY,
    "ANTHROPIC_AWS_API_KEY": DUMMY_KEY,
    "ANTHROPIC_FOUNDRY_API_KEY": DUMMY_KEY,
    "AWS_ACCESS_KEY_ID": DUMMY_KEY,
    "AWS_SECRET_ACCESS_KEY": DUMMY_KEY,
    # Without these, the cloud SDKs would use the user's files and tools, or a metadata address.
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
    "IDENTITY_HEADER": DUMMY_KEY,
}
# The SDKs require these, and normally read them with the credentials. Values that the user has set are kept.
_DEFAULT_SETTINGS = {
    ("AWS_REGION", "AWS_DEFAULT_REGION"): "us-east-1",
    ("ANTHROPIC_AWS_WORKSPACE_ID",): "wrkspc_thinkcheck",
    ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"): "thinkcheck",
    ("CLOUD_ML_REGION",): "global",
}
# An application may read its key from its own variable, so these get the dummy key instead of being unset.
_KEY_VARIABLE = re.compile(
    r"(.*(ANTHROPIC|CLAUDE|BEDROCK|VERTEX).*|AZURE_.*|GOOGLE_.*)_(KEY|TOKEN|SECRET|PASSWORD)(_.*)?"
)
_UNSET_VARIABLE = re.compile(
    r"ANTHROPIC_(AUTH_TOKEN|CUSTOM_HEADERS|PROFILE|IDENTITY_TOKEN.*|FEDERATION_.*|FOUNDRY_RESOURCE)"
    r"|AWS_(SESSION_TOKEN|SECURITY_TOKEN|(DEFAULT_)?PROFILE|ROLE_ARN|WEB_IDENTITY_.*|CONTAINER_.*|BEARER_TOKEN_.*)"
    r"|AWS_(CREDENTIAL_.*|IGNORE_CONFIGURED_ENDPOINT_URLS|USE_(FIPS|DUALSTACK)_ENDPOINT)"
    r"|AZURE_(CLIENT_CERTIFICATE_.*|FEDERATED_TOKEN_FILE)|IDENTITY_SERVER_THUMBPRINT|MSI_(ENDPOINT|SECRET)"
    r"|CLOUDSDK_AUTH_.*|VERTEX(AI)?_CREDENTIALS"
)


def get_environment_changes(url: str, current: Mapping[str, str]) -> dict[str, str | None]:
    """Return the variables to set in the environment `current` for the mock at `url`. None means unset."""
    changes: dict[str, str | None] = {}
    for name, value in current.items():
        if _UNSET_VARIABLE.fullmatch(name):
            changes[name] = None
        elif _KEY_VARIABLE.fullmatch(name) or value.startswith("sk-ant-"):
            changes[name] = DUMMY_KEY
    no_proxy = ",".join(filter(None, [current.get("no_proxy") or current.get("NO_PROXY"), "127.0.0.1"]))
    if not no_proxy.startswith("*"):
        changes |= {"NO_PROXY": no_proxy, "no_proxy": no_proxy}
    for names, default in _DEFAULT_SETTINGS.items():
        value = next(filter(None, map(current.get, names)), default)
        changes |= {name: value for name in names if not current.get(name)}
    identities = {
        "GOOGLE_APPLICATION_CREDENTIALS": _write_google_credentials(url),
        "IDENTITY_ENDPOINT": url + TOKEN_PATH,
    }
    return changes | _DUMMY_CREDENTIALS | identities | {name: url + path for name, path in _BASE_PATHS.items()}


def build_safe_environment(url: str) -> dict[str, str]:
    merged = {**os.environ, **get_environment_changes(url, os.environ)}
    return {name: value for name, value in merged.items() if value is not None}
