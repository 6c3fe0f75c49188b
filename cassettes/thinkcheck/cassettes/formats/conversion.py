"""Convert between thinkcheck's format and vcrpy's."""

import os
from pathlib import Path
from typing import Any

from thinkcheck.cassettes.formats import files, native
from thinkcheck.cassettes.formats.fields import build_interaction
from thinkcheck.cassettes.interaction import CassetteError, Interaction
from thinkcheck.cassettes.redaction.redactor import Redactor, Secrets
from thinkcheck.cassettes.redaction.signatures import SignatureRedactor


class Serializer:
    """thinkcheck's format, for `VCR.register_serializer`. It also reads every format that `audit` does."""

    @staticmethod
    def serialize(cassette: dict[str, Any]) -> str:
        interactions = (build_interaction(entry["request"], entry["response"]) for entry in cassette["interactions"])
        return native.Writer(interactions).dump(cassette.get("metadata")).decode()

    @staticmethod
    def deserialize(text: str) -> dict[str, Any]:
        recording = files.parse_recording(text.encode())
        return build_vcrpy_cassette(recording.interactions, recording.metadata)


def build_vcrpy_cassette(interactions: list[Interaction], metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the dictionary that a vcrpy serializer takes, with bodies as bytes."""
    entries = []
    for item in interactions:
        body, chunks = None if item.request_body is None else bytes(item.request_body), item.chunks
        request = {"method": item.method, "uri": item.url, "body": body, "headers": item.request_headers}
        response: dict[str, Any] = {
            "status": {"code": item.status, "message": item.reason},
            "headers": item.response_headers,
            "body": {"string": b"".join(chunks) if chunks else None},
        }
        if len(chunks) > 1:
            response["chunks"] = list(map(len, chunks))
        entries.append({"request": request, "response": response | item.extra})
    return {"version": 1, "interactions": entries} | ({"metadata": metadata} if metadata else {})


def redact_interactions(interactions: list[Interaction], redactor: Redactor) -> list[Interaction]:
    """Redact `interactions` with the credentials of all of them, including the signatures after redacted text."""
    for interaction in interactions:
        redactor.learn_secrets(interaction)
    return list(map(SignatureRedactor().redact_signatures, map(redactor.redact_interaction, interactions)))


def convert(
    source: str | os.PathLike[str], target: str | os.PathLike[str], *, redact: Secrets = (), overwrite: bool = False
) -> int:
    """Write `source` as vcrpy's YAML if `target` ends in .yaml or .yml, and otherwise in thinkcheck's format.

    Only secrets are removed. Return the number of exchanges.
    """
    redactor, target = Redactor(redact), Path(target)
    if target.suffix.lower() in (".gz", ".har", ".jsonl", ".ndjson"):
        raise CassetteError(f"thinkcheck writes no {target.suffix} files. Use a target that ends in .json or .yaml.")
    recording = files.read_recording(Path(source))
    if target.exists() and not overwrite:
        raise CassetteError(f"Target {target} already exists. Delete it or choose another path.")
    interactions = redact_interactions(recording.interactions, redactor)
    metadata = redactor.redact_metadata(recording.metadata)
    if target.suffix.lower() in (".yaml", ".yml"):
        from vcr.serializers import compat, yamlserializer  # type: ignore[import-untyped]

        cassette = build_vcrpy_cassette(interactions, metadata)
        for entry in cassette["interactions"]:
            compat.convert_to_unicode(entry["request"])
            compat.convert_to_unicode(entry["response"])
        data = yamlserializer.serialize(cassette).encode()
    else:
        data = native.Writer(interactions).dump(metadata)
    files.write_atomically(target, data)
    return len(interactions)
