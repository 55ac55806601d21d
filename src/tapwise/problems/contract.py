"""The numerical contract."""

from tapwise.problems.problem import Problem

#: The most that ‖result − exact‖ / ‖exact‖ may be.
TOLERANCE = {"float64": 1e-12, "float32": 2e-5, "tf32": 1e-3, "float16": 1e-3, "bfloat16": 8e-3}


def product_type(problem: Problem) -> str:
    """The type in which values are multiplied."""
    return getattr(problem, "product", next(iter(problem.operands.values())).dtype)


def may_use_tf32(problem: Problem) -> bool:
    return bool(problem.flops) and problem.device != "cpu" and product_type(problem) == "float32"


def tolerance(problem: Problem, tf32: bool) -> float:
    """That of the coarsest type that is involved. Zero asks for equality."""
    if getattr(problem, "moves_bits", False):
        return 0.0
    types = [product_type(problem), *(spec.dtype for spec in problem.operands.values())]
    return max(TOLERANCE.get(name, 0.0) for name in types + ["tf32"] * (tf32 and may_use_tf32(problem)))
