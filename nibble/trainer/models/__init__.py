"""The torch code that the engine and the learner share, so that they compute the same probabilities."""
