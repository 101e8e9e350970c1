"""Both ends of every route by which the learner's weights reach the engines."""
