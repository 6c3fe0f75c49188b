"""Who may use the control routes, which expose conversations and can change replies and verdicts.

Without a control token, the server is on loopback and trusts a loopback `Host`. With one, only the token is trusted:
a remote client can send any `Host`, and a container's port forwarder can make its address look local.
"""

import base64
import contextlib
import hmac
from collections.abc import Awaitable

from aiohttp import web

from thinkcheck.mockserver.http.context import get_context, get_target
from thinkcheck.mockserver.http.transport import Handler, require_local_origin, require_same_origin, send_response
from thinkcheck.pipeline.responses import build_error_response
from thinkcheck.wire.errors import ErrorTemplate

_HEALTH_PATH = "/_thinkcheck/health"
_NO_TOKEN = ErrorTemplate(
    "",
    "thinkcheck requires its control token for this route, as a bearer token or as the password of basic "
    "authentication. It is THINKCHECK_CONTROL_TOKEN, or else the token that the server printed at startup.",
    401,
)


def require_trusted_host(handler: Handler) -> Handler:
    """Reject cross-origin requests and, unless the server has a control token, a `Host` other than loopback."""
    handle_local, handle_any_host = require_local_origin(handler), require_same_origin(handler)
    return lambda request: (handle_any_host if get_context(request).control_token else handle_local)(request)


def require_control_token(handler: Handler) -> Handler:
    """Answer 401 if the server has a control token that the request lacks. A health check needs none."""

    def handle_if_authorized(request: web.Request) -> Awaitable[web.StreamResponse]:
        token = get_context(request).control_token
        if not token or get_target(request).path == _HEALTH_PATH or _has_token(request, token):
            return handler(request)
        response = build_error_response(_NO_TOKEN(), authenticated=False)
        # A browser then asks for the token, and sends it only to this origin.
        response.headers["www-authenticate"] = 'Basic realm="thinkcheck"'
        return send_response(request, response)

    return handle_if_authorized


def _has_token(request: web.Request, token: str) -> bool:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    with contextlib.suppress(ValueError):
        sent = base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else value.encode()
        return hmac.compare_digest(sent, token.encode())
    return False
