"""The process that decides what runs when. It hears from engines, graders and learner, and runs no model."""
