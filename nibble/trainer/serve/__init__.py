"""`nibble serve`: serves the policy over OpenAI's API while it trains, for clients that run their own rollouts."""
