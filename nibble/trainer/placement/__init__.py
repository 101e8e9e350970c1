"""Where a run's processes go: the planner, which is pure, and the cluster that follows its plan."""
