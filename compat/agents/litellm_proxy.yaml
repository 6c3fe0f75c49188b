# LiteLLM's proxy. Its upstream comes from ANTHROPIC_API_BASE.
model_list:
  - model_name: claude-opus-5-5
    litellm_params:
      model: anthropic/claude-opus-5-5
      api_base: os.environ/ANTHROPIC_API_BASE
      api_key: os.environ/ANTHROPIC_API_KEY
general_settings:
  master_key: os.environ/THINKCHECK_PROXY_KEY
