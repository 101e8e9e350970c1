"""`nibble serve`: the policy in training behind OpenAI's protocol, for agents that own their loop."""
