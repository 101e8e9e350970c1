"""Decides which devices a run's learner and engines get, and starts them on a Ray cluster where there is one."""
