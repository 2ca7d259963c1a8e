"""From a checked call to kernels that run it."""

from .plan import Plan
from .planner import forget_plans, plan_for, problem_for, wait_for_builds

__all__ = ["Plan", "forget_plans", "plan_for", "problem_for", "wait_for_builds"]
