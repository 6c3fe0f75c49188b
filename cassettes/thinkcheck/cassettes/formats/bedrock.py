"""Read a record of Amazon Bedrock's model invocation log."""

import json
from pathlib import Path
from typing import Any

from thinkcheck.cassettes.formats.bodies import build_bedrock_request, is_other_vendor
from thinkcheck.cassettes.formats.fields import build_interaction, encode_events
from thinkcheck.cassettes.interaction import CassetteError, Interaction, decompress_body
from thinkcheck.platforms.converse.response import decode_converse_events
from thinkcheck.wire.codec import JSON

_ACTIONS = {
    "InvokeModel": "invoke",
    "InvokeModelWithResponseStream": "invoke-with-response-stream",
    "Converse": "converse",
    "ConverseStream": "converse-stream",
}


class StoredBodies:
    """Local copies of the large bodies that Bedrock stores as separate S3 objects. Nothing is downloaded."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.used_paths: set[Path] = set()

    def read_body(self, uri: str) -> bytes | None:
        """Return the object `uri` if it is in the log's directory, under the last parts of its key."""
        parts = [part for part in uri.split("/")[3:] if part not in ("", ".", "..")]
        for start in range(len(parts)):
            path = self._directory.joinpath(*parts[start:])
            try:
                data = path.read_bytes()
            except OSError:
                continue
            self.used_paths.add(path)
            return decompress_body(data)
        return None


def read_invocation(record: JSON, stored_bodies: StoredBodies | None) -> Interaction:
    body, output = (_read_body(record, direction, stored_bodies) for direction in ("input", "output"))
    action = _ACTIONS.get(record["operation"], "other")
    if body is None and action != "other" and not is_other_vendor({"modelId": record["modelId"]}):
        raise CassetteError(
            "its request body is not in the log; turn on text delivery, and copy large bodies from S3 beside the log"
        )
    status = 200
    if error_code := record.get("errorCode"):
        status, output = 400 if error_code == "ValidationException" else 500, output or {"message": ""}
    elif isinstance(output, list):
        if action.startswith("converse"):
            output = list(decode_converse_events(pair for event in output for pair in event.items()))
        output = encode_events(output)
    request = build_bedrock_request(record["modelId"], action, body)
    interaction = build_interaction(request, {"status": status, "json": output})
    interaction.is_verbatim = True
    return interaction


def _read_body(record: JSON, direction: str, stored_bodies: StoredBodies | None) -> Any:
    fields = record.get(direction) or {}
    body = fields.get(f"{direction}BodyJson")
    if body is None and stored_bodies and (uri := fields.get(f"{direction}BodyS3Path")):
        body = stored_bodies.read_body(uri)
    return json.loads(body) if isinstance(body, str | bytes) else body
