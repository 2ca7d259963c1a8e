"""Problem and device, to plan, to launch."""

from .plans import execute, forget_plans, plan_for

__all__ = ["execute", "forget_plans", "plan_for"]
