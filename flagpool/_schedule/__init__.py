"""The planner: from a problem and a device to passes, and a schedule for each. Nothing is timed at run time."""
