"""From a checked call to the kernel that runs it. `backend.py` has the interface."""

from .planner import problem_for, runner_for, wait_for_builds

__all__ = ["problem_for", "runner_for", "wait_for_builds"]
