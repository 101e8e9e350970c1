"""What turns a prompt into a scored rollout: datasets, rewards and the processes that run them."""

from nibble.env.maths import math_reward

__all__ = ["math_reward"]
