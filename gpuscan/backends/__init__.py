"""Problem and device, to plan, to launch."""

from .plans import execute, execute_on, forget_plans, plan_for

__all__ = ["execute", "execute_on", "forget_plans", "plan_for"]
