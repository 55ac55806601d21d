"""Activations and binary operations, against PyTorch."""

import tapwise as tw
from tapwise.arrays.kind import Array
from tapwise.arrays.samples import Fill
from tapwise.bench import peers
from tapwise.bench.workload import FORWARD, Function, Peer, Workload
from tapwise.problems.activation import Activation
from tapwise.problems.elementwise import Activate, Binary


def _times(factor: float, x: Array) -> Array:
    """Spares the peer a pass over memory where it can."""
    return x if factor == 1 else factor * x


def pytorch_activation(activation: Activation) -> Function:
    from torch.nn import functional

    a, b, c = activation.padded
    formulas: dict[str, Function] = {
        "identity": lambda x: x.clone(),
        "relu": lambda x: x.relu(),
        "clipped_relu": lambda x: functional.hardtanh(x, 0.0, a),
        "leaky_relu": lambda x: functional.leaky_relu(x, a),
        "elu": lambda x: functional.elu(x, a),
        "sigmoid": lambda x: x.sigmoid(),
        "tanh": lambda x: _times(b, _times(a, x).tanh()),
        "softplus": lambda x: functional.softplus(x, a, b),
        "abs": lambda x: x.abs(),
        "power": lambda x: (_times(b, x) + a if a else _times(b, x)).pow(c),
        "gelu": lambda x: functional.gelu(x),
        "silu": lambda x: functional.silu(x) if a == 1 else x * (a * x).sigmoid(),
        "hardswish": lambda x: functional.hardswish(x),
    }
    return formulas[activation.kind]


def _pytorch_binary(problem: Binary) -> Function:
    import torch

    scale_a, scale_b = problem.scales
    if problem.op == "add":
        return lambda a, b: torch.add(_times(scale_a, a), b, alpha=scale_b)
    operation: Function = getattr(torch, {"mul": "mul", "min": "minimum", "max": "maximum"}[problem.op])
    return lambda a, b: operation(_times(scale_a, a), _times(scale_b, b))


class Activations(Workload[Activate]):
    problem_type = Activate
    peers = (Peer("pytorch", lambda problem: pytorch_activation(problem.activation)), peers.COPY)

    def ours(self, problem: Activate, on_tensors: bool) -> Function:
        activation = problem.activation
        return lambda x: tw.activation(x, activation)

    def gradients(self, problem: Activate, dy: Array, /, **inputs: Array) -> tuple[Array, ...]:
        return (tw.activation_backward(dy, inputs["x"], problem.activation),)

    def fill(self, problem: Activate, name: str, data: str | None) -> Fill:
        return Fill(3, uniform=problem.activation.kind == "power")  # reaches every kink; a root needs a positive base


class BinaryOperations(Workload[Binary]):
    problem_type = Binary
    peers = (Peer("pytorch", _pytorch_binary), peers.COPY)
    passes = (FORWARD,)

    def ours(self, problem: Binary, on_tensors: bool) -> Function:
        op, scales = problem.op, problem.scales
        return lambda a, b: tw.binary(a, b, op, scales=scales)
