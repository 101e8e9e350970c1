"""Decides what runs when. The orchestrator directs the engines, the graders and the learner, and runs no model."""
