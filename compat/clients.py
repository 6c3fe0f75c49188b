"""The clients that the suite runs, at pinned versions, and the releases before and after each known fix."""

from typing import NamedTuple

from environments import Environment

Flags = tuple[str, ...]
STREAMING_FLAG_SETS: tuple[Flags, ...] = (("--stream",), ("--stream", "--summarized"))
ALL_FLAG_SETS: tuple[Flags, ...] = ((), ("--summarized",), *STREAMING_FLAG_SETS)
#: Both values of each flag, in half the time of `ALL_FLAG_SETS`.
DEFAULT_FLAG_SETS: tuple[Flags, ...] = (("--stream",), ("--summarized",))
#: The scenarios that apply only to a client that asks for their feature.
FEATURE_SCENARIOS = ("tool-search", "programmatic-call", "compaction", "fallback")


class Agent(NamedTuple):
    name: str
    title: str
    environment: Environment
    file: str
    #: A second agent, which runs `FEATURE_SCENARIOS`.
    features_file: str = ""
    #: Each scenario runs once with each set of command-line flags.
    flag_sets: tuple[Flags, ...] = DEFAULT_FLAG_SETS
    #: If empty, the default scenarios.
    scenarios: tuple[str, ...] = ()
    #: A reference agent is also fuzzed, and must be intact in every scenario.
    is_reference: bool = False
    #: The tools that the mock may call.
    tools: tuple[str, ...] = ("lookup", "translate")


class Proxy(NamedTuple):
    name: str
    title: str
    environment: Environment
    api_format: str
    #: LiteLLM's configuration, or Portkey's, which is a list of request headers.
    file: str = "litellm_proxy.yaml"
    excluded_features: tuple[str, ...] = ()


Client = Agent | Proxy


class ReleasePair(NamedTuple):
    """Two releases of a client. `cause` must be reported for `before`, and not for `after`."""

    name: str
    defect_id: str
    cause: str
    before: Client
    after: Client


def _pin_python_packages(*pins: str) -> Environment:
    return Environment(pins)


def _pin_node_packages(*pins: str) -> Environment:
    return Environment((*pins, "zod==4.7.4"), is_node=True)


# The newest release whose proxy could be installed.
_PROXY_ENVIRONMENT = _pin_python_packages("litellm[proxy]==1.108.36")
_LANGCHAIN = Agent(
    "langchain",
    "LangChain",
    _pin_python_packages("langchain-anthropic==1.9.3", "langchain==1.7.2"),
    "langchain_agent.py",
)
_LITELLM_PROXY = Proxy("litellm-messages", "LiteLLM's proxy, Messages front", _PROXY_ENVIRONMENT, "anthropic")
_PORTKEY_ENVIRONMENT = Environment(("@portkey-ai/gateway==1.15.2",), is_node=True)
_MASTRA = Agent(
    "mastra",
    "Mastra",
    _pin_node_packages(
        "@mastra/core==1.85.0", "@mastra/memory==1.41.2", "@mastra/libsql==1.31.1", "@ai-sdk/anthropic==4.0.129"
    ),
    "mastra_agent.mjs",
)

AGENTS = (
    Agent(
        "python-sdk",
        "Python SDK",
        _pin_python_packages("anthropic==2.25.0"),
        "anthropic_agent.py",
        "anthropic_features.py",
        flag_sets=ALL_FLAG_SETS,
        is_reference=True,
    ),
    Agent(
        "typescript-sdk",
        "TypeScript SDK",
        _pin_node_packages("@anthropic-ai/sdk==1.25.0"),
        "anthropic_agent.mjs",
        "anthropic_features.mjs",
        flag_sets=ALL_FLAG_SETS,
        is_reference=True,
    ),
    Agent(
        "pydantic-ai",
        "pydantic-ai",
        _pin_python_packages("pydantic-ai-slim[anthropic]==2.85.0"),
        "pydantic_ai_agent.py",
        "pydantic_ai_features.py",
        flag_sets=ALL_FLAG_SETS,
        is_reference=True,
    ),
    _LANGCHAIN,
    Agent(
        "langchain-js",
        "LangChain.js",
        _pin_node_packages(
            "@langchain/anthropic==1.6.12", "langchain==1.6.16", "@langchain/langgraph==1.8.3", "@langchain/core==1.5.7"
        ),
        "langchain_agent.mjs",
    ),
    Agent(
        "llama-index", "LlamaIndex", _pin_python_packages("llama-index-llms-anthropic==0.13.2"), "llama_index_agent.py"
    ),
    Agent(
        "strands",
        "Strands",
        _pin_python_packages("strands-agents[anthropic]==1.72.0"),
        "strands_agent.py",
        flag_sets=STREAMING_FLAG_SETS,
    ),
    Agent("litellm", "LiteLLM", _pin_python_packages("litellm==1.117.1"), "litellm_agent.py"),
    Agent(
        "openai-agents",
        "OpenAI Agents",
        _pin_python_packages("openai-agents[litellm]==0.30.0", "litellm==1.117.1"),
        "openai_agents_agent.py",
    ),
    Agent("vercel-ai", "Vercel AI", _pin_node_packages("ai==7.1.27", "@ai-sdk/anthropic==4.0.129"), "vercel_agent.mjs"),
    _MASTRA,
    _MASTRA._replace(
        name="mastra-working-memory",
        title="Mastra with working memory",
        flag_sets=(("--working-memory",),),
        scenarios=("plain",),
        tools=("lookup", "updateWorkingMemory"),
    ),
)
PROXIES = (
    _LITELLM_PROXY,
    Proxy("litellm-chat", "LiteLLM's proxy, chat front", _PROXY_ENVIRONMENT, "openai"),
    Proxy("litellm-responses", "LiteLLM's proxy, Responses front", _PROXY_ENVIRONMENT, "responses"),
    Proxy("portkey-messages", "Portkey, Messages front", _PORTKEY_ENVIRONMENT, "anthropic", "portkey_headers.txt"),
    Proxy("portkey-chat", "Portkey, chat front", _PORTKEY_ENVIRONMENT, "openai", "portkey_headers.txt"),
)


def _create_release_pair(name: str, defect_id: str, cause: str, client: Client, fixed_version: str) -> ReleasePair:
    """Pair `client` with a copy whose first pin is `fixed_version`."""
    client_pin, *other_pins = client.environment.pins
    fixed_environment = _pin_python_packages(f"{client_pin.partition('==')[0]}=={fixed_version}", *other_pins)
    return ReleasePair(
        name,
        defect_id,
        cause,
        client._replace(name=f"{name}-before"),
        client._replace(name=f"{name}-after", environment=fixed_environment),
    )


# Both LiteLLM releases also remove the betas of these features, which is unrelated to the fixed defect.
_FEATURES_WITH_OTHER_BETAS = (
    "threads",
    "mcp",
    "clear_at",
    "turn_effort",
    "tool_changes",
    "compaction",
    "fallback",
    "resumption",
    "context_edits",
    "async_tools",
)
RELEASE_PAIRS = (
    _create_release_pair(
        "langchain-fix",
        "F17",
        "thinking-key-missing",
        _LANGCHAIN._replace(
            environment=_pin_python_packages("langchain-anthropic==1.5.2", "langchain==1.7.1"),
            flag_sets=STREAMING_FLAG_SETS[:1],
            scenarios=("signature-only",),
        ),
        "1.5.3",
    ),
    _create_release_pair(
        "pipecat-fix",
        "F1",
        "empty-thinking-dropped",
        Agent(
            "",
            "Pipecat",
            _pin_python_packages("pipecat-ai[anthropic]==1.6.0"),
            "pipecat_agent.py",
            flag_sets=((),),
            scenarios=("plain",),
        ),
        "1.7.0",
    ),
    _create_release_pair(
        "agno-fix",
        "F8",
        "thinking-merged",
        Agent(
            "",
            "Agno",
            _pin_python_packages("agno[anthropic]==3.0.5"),
            "agno_agent.py",
            scenarios=("adjacent-thinking",),
        ),
        "3.0.6",
    ),
    _create_release_pair(
        "litellm-fix",
        "F35",
        "beta-withheld",
        _LITELLM_PROXY._replace(
            environment=_pin_python_packages("litellm[proxy]==1.102.0"), excluded_features=_FEATURES_WITH_OTHER_BETAS
        ),
        "1.103.0",
    ),
)
