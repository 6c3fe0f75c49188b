"""Google Cloud's Vertex AI (A108, A109)."""

import re

from thinkcheck.pipeline.interfaces import HttpResponse
from thinkcheck.platforms import base
from thinkcheck.platforms.features import UNSUPPORTED_ON_BEDROCK_AND_VERTEX
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.errors import ApiError, ErrorTemplate

_VERSION = "vertex-2023-10-16"
_MODEL_ID = re.compile(r"(?P<model>.*?)(?:-v[0-9])?(?:@(?:(?P<date>[0-9]{8})|default|latest))?", re.DOTALL)
_GOOGLE_STATUSES = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED"}
# Our wording.
_WRONG_LOCATION = ErrorTemplate(
    "A108", "Publisher Model `{model}` is served only in the locations global, us and eu.", 404
)


class VertexAdapter(base.CloudAdapter):
    name, title = "vertex", "Vertex AI"
    path_pattern = re.compile(
        r"/projects/[^/]+/locations/(?P<location>[^/]+)/publishers/anthropic/models/"
        r"(?P<model>[^/]+):(?P<action>rawPredict|streamRawPredict)\Z"
    )
    max_megabytes = 30
    key_headers = ()
    max_beta_header_lines = 1
    unsupported_features = UNSUPPORTED_ON_BEDROCK_AND_VERTEX
    id_infix = "vrtx_"
    removed_header_prefixes = base.ACCOUNT_HEADER_PREFIXES

    def translate_body(self, body: bytes) -> JSON:
        fields, name = base.decode_fields(body), self.route["model"]
        if self.is_count:
            name = base.pop_field(fields, "model")
            fields.setdefault("anthropic_version", _VERSION)
        self.sent_model_id, fields["model"] = name, self._resolve_model(name)
        self.version, self.betas = base.pop_version(fields, _VERSION, "A108"), base.pop_betas(fields)
        return fields

    @property
    def is_count(self) -> bool:
        return self.route["model"] == "count-tokens"

    def _resolve_model(self, name: str) -> str:
        """Return Anthropic's id for `name`. Only the 4.5 and 4.6 models are served in single regions."""
        match = _MODEL_ID.fullmatch(name)
        assert match
        model_id = "-".join(filter(None, match.groups()))
        model = self.models.find_model(model_id)
        needs_multi_region = model and not model.guessed_from and not model.name.endswith(("-4-5", "-4-6"))
        if needs_multi_region and not self.is_count and self.route["location"] not in ("global", "us", "eu"):
            raise _WRONG_LOCATION("model", model=name)
        return model_id

    def encode_headers(self, headers: dict[str, str]) -> dict[str, str]:
        headers = super().encode_headers(headers)
        if "request-id" in headers:
            headers["request-id"] = self.insert_id_infix(headers["request-id"])
        return headers

    def encode_error(self, response: HttpResponse, error: ApiError) -> object:
        if error.status not in _GOOGLE_STATUSES or error.details:
            return super().encode_error(response, error)
        message = base.NO_CREDENTIALS_MESSAGE if error.status == 401 else error.message
        body = {"error": {"code": error.status, "message": message, "status": _GOOGLE_STATUSES[error.status]}}
        return [body] if self.is_stream_route else body
