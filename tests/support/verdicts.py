def get_findings(mock):
    return [(finding.kind, finding.cause) for finding in mock.report().findings]


def get_note_causes(mock):
    return [note.cause for note in mock.report().notes]
