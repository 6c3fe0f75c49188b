"""Parse and digest only the parts of a request that are new. A client resends its whole history on every turn.

Only facts that need no context are cached, never a verdict: betas, model and account can change one.
"""

from thinkcheck.pipeline.cache.conversations import DEFAULT_BUDGET, ConversationCache
from thinkcheck.pipeline.cache.generations import GenerationCache

__all__ = ["DEFAULT_BUDGET", "ConversationCache", "GenerationCache"]
