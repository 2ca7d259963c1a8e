"""The planner without data or a GPU."""

from gpuscan.backends.stages import routes
from gpuscan.calls.problem import describe


def ways(request, operands, card):
    return routes(describe(request, operands), operands, (), card)


def best_route(request, operands, card):
    return ways(request, operands, card)[0]
