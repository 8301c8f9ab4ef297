"""The policy for vLLM servers."""
