"""Microsoft Foundry (A110)."""

import re

from thinkcheck.pipeline.interfaces import HttpResponse
from thinkcheck.platforms import base
from thinkcheck.platforms.features import Feature
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.errors import ApiError, ErrorTemplate

_DEPLOYMENT_NAME = re.compile(r"[\w.-]+")
_MODEL_IN_NAME = re.compile(r"(opus|sonnet|haiku|fable|mythos)[-_.]?([0-9])(?:[-_.]?([0-9])(?![0-9]))?")
# Our wording.
_NO_DEPLOYMENT = ErrorTemplate("A110", "The API deployment for this resource does not exist.", 404)


class FoundryAdapter(base.CloudAdapter):
    name, title = "foundry", "Microsoft Foundry"
    max_megabytes = 32
    unsupported_features = frozenset({Feature.FALLBACKS, Feature.MCP_PINNING})
    removed_header_prefixes = tuple(f"anthropic-ratelimit-{name}tokens" for name in ("", "input-", "output-"))
    request_id_header = "apim-request-id"

    def accepts_request(self, request: base.CloudRequest) -> bool:
        return request.host.endswith(".azure.com") or "api-key" in request.headers or request.is_local_anthropic_path

    def translate_body(self, body: bytes) -> JSON:
        fields = base.decode_fields(body)
        deployment = self.sent_model_id = base.pop_field(fields, "model")
        return fields | {"model": deployment if self.models.find_model(deployment) else _guess_model(deployment)}

    def encode_error(self, response: HttpResponse, error: ApiError) -> object:
        if error.status == 404 and not error.details:
            return {"error": {"code": "DeploymentNotFound", "message": error.message}}
        return super().encode_error(response, error)


def _guess_model(deployment: str) -> str:
    """Return the id of the model that the name of `deployment` mentions, or else of the default model."""
    if not _DEPLOYMENT_NAME.fullmatch(deployment):
        raise _NO_DEPLOYMENT("model")
    if match := _MODEL_IN_NAME.search(deployment.lower()):
        return f"claude-{'-'.join(filter(None, match.groups()))}{base.UNRESOLVED_SUFFIX}"
    return base.UNRESOLVED_MODEL
