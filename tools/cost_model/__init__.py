"""Refits the GPU planner. `__main__.py` has the commands."""
