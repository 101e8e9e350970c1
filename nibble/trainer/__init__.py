"""The bundled trainer: asynchronous GRPO and PPO, in which generation, grading and learning overlap."""
