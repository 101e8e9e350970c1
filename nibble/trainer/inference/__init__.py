"""The engines that generate answers: nibble's own torch engine, and a client of vLLM."""
