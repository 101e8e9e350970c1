"""The vLLM engine. nibble talks to `vllm serve` over HTTP, so vLLM may live in an environment of its own."""
