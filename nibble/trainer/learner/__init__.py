"""The process, or several, that turns graded answers into new weights."""
