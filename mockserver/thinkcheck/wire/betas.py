"""Beta names: constants for those that enable a feature of the mock, and the set that it accepts (A4, A5)."""

BINDING_CONTROLS = "thinking-binding-controls-2026-08-01"
CLEAR_AT = "mid-conversation-system-clear-at-2026-08-21"
COMPACT_ON_DEMAND = "compact-2026-09-04"
COMPACT_THRESHOLD = "compact-2026-01-12"
CONTEXT_MANAGEMENT = "context-management-2025-06-27"
DISPLAY_TITLES = "thinking-display-titles-2026-12-01"
DISPLAY_UPDATES = "thinking-display-updates-2026-08-18"
EXTENDED_BATCH_OUTPUT = "output-300k-2026-03-24"
FALLBACK = "server-side-fallback-2026-07-01"
FALLBACK_LIST_ONLY = "server-side-fallback-2026-06-01"
INLINE_TOOLS = "inline-tools-2026-09-15"
INTERLEAVED = "interleaved-thinking-2025-05-14"
LONG_CONTEXT = "context-1m-2025-08-07"
MCP = ("mcp-client-2025-04-04", "mcp-client-2025-11-20", "mcp-client-2026-09-15", "mcp-client-2026-11-21")
# From these versions on, a server needs a toolset (A61), and its list can be pinned (A62).
MCP_TOOLSETS, MCP_PINNING = MCP[1:3]
RESUMPTION = "resumption-2026-10-08"
THINKING_TOKEN_COUNT = "thinking-token-count-2026-05-13"
THREADS = "message-threads-2026-08-12"
TOOL_CHANGES = "mid-conversation-tool-changes-2026-07-01"
TURN_EFFORT = "mid-conversation-output-config-2026-07-01"
# The unpublished name under which Claude Code sends `TURN_EFFORT`.
TURN_EFFORT_ALIAS = "per-turn-control-2026-07-01"

# The betas that the mock accepts and ignores.
_IGNORED = (
    "admin-ip-allowlist-2026-10-22",
    "admin-user-sign-out-2026-10-08",
    "advanced-tool-use-2025-11-20",
    "advisor-tool-2026-03-01",
    "agent-memory-2026-07-22",
    "analytics-usage-cost-2026-08-24",
    "ce-claude-code-managed-settings-2026-10-06",
    "ce-connectors-2026-09-16",
    "ce-plugins-2026-09-01",
    "ce-project-tags-2026-10-09",
    "claude-code-20250219",
    "code-execution-2025-05-22",
    "code-execution-2025-08-25",
    "computer-use-2024-10-22",
    "computer-use-2025-01-24",
    "computer-use-2025-11-24",
    "dev-full-thinking-2025-05-14",
    "dreaming-2026-04-21",
    "effort-2025-11-24",
    "efs-2026-10-01",
    "experimental-claude-tag-2026-10-21",
    "extended-cache-ttl-2025-04-11",
    "fallback-credit-2026-06-01",
    "fallback-credit-2026-07-01",
    "fast-mode-2026-02-01",
    "files-api-2025-04-14",
    "fine-grained-tool-streaming-2025-05-14",
    "google-managed-data-controls-2026-09-01",
    "managed-agents-2026-04-01",
    "mcp-tunnels-2026-06-22",
    "message-batches-2024-09-24",
    "model-context-window-exceeded-2025-08-26",
    "oauth-2025-04-20",
    "output-128k-2025-02-19",
    "pdfs-2024-09-25",
    "platform-efs-attestation-2026-11-05",
    "prompt-caching-2024-07-31",
    "skills-2025-10-02",
    "spend-limit-reads-2026-09-26",
    "structured-outputs-2025-11-13",
    "structured-outputs-2025-12-15",
    "task-budgets-2026-03-13",
    "telemetry-destinations-2026-08-11",
    "token-counting-2024-11-01",
    "token-efficient-tools-2025-02-19",
    "tools-2024-04-04",
    "user-profiles-2026-03-24",
    "user-profiles-2026-08-18",
    "user-profiles-2026-09-04",
    "user-profiles-billing-2026-10-01",
    "web-fetch-2025-09-10",
    "webhooks-2026-10-07",
)
# The value of each string constant above.
_CONSTANTS = [value for name, value in dict(globals()).items() if name.isupper() and isinstance(value, str)]
MODELED = frozenset({*_CONSTANTS, *MCP})
KNOWN = MODELED.union(_IGNORED)


def has_mcp(sent_betas: frozenset[str], min_version: str = "") -> bool:
    """Return True for any MCP beta from `min_version` on. Unknown dates count, since new ones appear often."""
    return any(beta.startswith("mcp-client-") and beta >= min_version for beta in sent_betas)
