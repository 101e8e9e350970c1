"""The learner: one process, or one for each GPU, that turns graded answers into new weights."""
