"""OpenAI's completion routes and vLLM's additions. The other APIs are translated into its chat route."""
