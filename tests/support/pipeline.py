"""Drive the request pipeline in process, without a socket."""

from thinkcheck.cassettes.normalization import RecorderNormalizations, detect_normalizations
from thinkcheck.cassettes.reconciliation import RecordingChecker
from thinkcheck.cassettes.signatures import SignatureTable
from thinkcheck.pipeline.interfaces import HttpRequest, MessagesRequest
from thinkcheck.pipeline.options import PipelineOptions
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.platforms.routing import RequestDecoder
from thinkcheck.wire.models import ModelRegistry


def handle_request(workspace, headers, body, endpoint="messages"):
    return workspace.handle_request(MessagesRequest(list(headers), body, endpoint))


def decode_post(url, headers, body):
    return RequestDecoder(ModelRegistry({})).decode_request(HttpRequest("POST", url, list(headers), body))


def predict_responses(interactions, enforcement_mode=None):
    """Return the result for each recorded Messages request, and the report.

    With an `enforcement_mode`, nothing is inferred from the response that is to be predicted.
    """
    normalizations = RecorderNormalizations(detect_normalizations(interactions).punctuation)
    checker = RecordingChecker(Workspace(PipelineOptions()), SignatureTable(), normalizations)
    if enforcement_mode:
        create_resolver = checker.create_resolver
        checker.create_resolver = lambda response: create_resolver(response)._replace(
            get_enforcement_mode=lambda _: enforcement_mode
        )
    results = list(filter(None, map(checker.check_interaction, interactions)))
    return results, checker.workspace.build_report()
