"""Select the platform of a request. Every entry point uses this one lookup."""

import re
from typing import Any

from thinkcheck.pipeline.cache import GenerationCache
from thinkcheck.pipeline.interfaces import HttpRequest, MessagesRequest
from thinkcheck.wire.models import ModelRegistry

# A gateway may add a path prefix, and some clients expect a base URL that ends in /v1.
_MESSAGES_ROUTE = re.compile(r"[^?#]*?(?P<v1>/v1)?/messages(?P<count>/count_tokens)?/?(?:[?#].*)?")
_CLAUDE_MODEL = re.compile(rb'"model"\s*:\s*"[^"]*claude')
_DIRECT_URLS = ("/v1/messages", "/v1/messages?beta=true", "/messages")


class RequestDecoder:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._translation_cache: GenerationCache[bytes, Any] = GenerationCache(28 << 20)

    def decode_request(self, request: HttpRequest) -> MessagesRequest | None:
        """Return `request` as a Messages or token count request, or None if it is neither."""
        if request.method.upper() != "POST":
            return None
        if request.url in _DIRECT_URLS and not _has_cloud_header(request):
            return MessagesRequest(request.headers, request.body)
        return self._decode_cloud_request(request) or _decode_anthropic_request(request)

    def _decode_cloud_request(self, request: HttpRequest) -> MessagesRequest | None:
        # Only cloud traffic pays for importing the adapters.
        from thinkcheck.platforms import base, bedrock, foundry, vertex
        from thinkcheck.platforms.converse import adapter as converse

        cloud_request = base.parse_cloud_request(request)
        # The first adapter that accepts the request handles it. The first three share their paths.
        for adapter_class in (
            bedrock.MantleAdapter,
            bedrock.AwsAdapter,
            foundry.FoundryAdapter,
            vertex.VertexAdapter,
            bedrock.InvokeModelAdapter,
            converse.ConverseAdapter,
            converse.InvokeModelCountAdapter,
        ):
            if route := adapter_class.path_pattern.search(cloud_request.path):
                adapter = adapter_class(route, self._models, self._translation_cache)
                if adapter.accepts_request(cloud_request):
                    return adapter.decode_request(cloud_request)
        return None


def _decode_anthropic_request(request: HttpRequest) -> MessagesRequest | None:
    route = _MESSAGES_ROUTE.fullmatch(request.url)
    # Other services also have a /messages route, and some recorders remove the whole URL.
    is_claude = (
        isinstance(request.body, bytes) and (route or "/" not in request.url) and _CLAUDE_MODEL.search(request.body)
    )
    if not ((route and route["v1"]) or is_claude or request.url.partition("?")[0] in _DIRECT_URLS):
        return None
    if route and route["count"]:
        return MessagesRequest(request.headers, request.body, "count", "/v1/messages/count_tokens")
    return MessagesRequest(request.headers, request.body)


def _has_cloud_header(request: HttpRequest) -> bool:
    for name, value in request.headers:
        match name.lower():
            case "api-key":
                return True
            case "authorization" if value.startswith("AWS4-"):
                return True
            case "user-agent" if "BedrockMantle" in value:
                return True
    return False
