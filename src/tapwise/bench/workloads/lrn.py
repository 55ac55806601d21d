"""Local response normalisation, against PyTorch and onnxruntime."""

from typing import Any

import tapwise as tw
from tapwise.arrays.kind import Array
from tapwise.arrays.samples import Fill
from tapwise.bench import peers
from tapwise.bench.workload import Function, Peer, Unsupported, Workload
from tapwise.problems.lrn import Lrn


def _pytorch(problem: Lrn) -> Function:
    from torch.nn.functional import local_response_norm

    norm = problem.norm
    if norm.mode != "across" or norm.before != norm.size // 2:
        raise Unsupported("it has no such window")
    size, alpha, beta, k = norm.size, norm.alpha, norm.beta, norm.k
    return lambda x: local_response_norm(x, size, alpha, beta, k)


def _onnx_attributes(problem: Lrn) -> dict[str, Any]:
    norm = problem.norm
    if norm.mode != "across" or norm.before != norm.after or problem.x.ndim != 4:
        raise Unsupported("it has only centred windows across the channels of 2-D images")
    return {"size": norm.size, "alpha": norm.alpha, "beta": norm.beta, "bias": norm.k}


class Normalisation(Workload[Lrn]):
    problem_type = Lrn
    peers = (
        Peer("pytorch", _pytorch),
        peers.compiled(_pytorch),
        peers.onnxruntime("LRN", ("x",), _onnx_attributes),
        peers.COPY,
    )

    def ours(self, problem: Lrn, on_tensors: bool) -> Function:
        settings = problem.settings()
        return lambda x: tw.lrn(x, **settings)

    def gradients(self, problem: Lrn, dy: Array, /, **inputs: Array) -> tuple[Array, ...]:
        return (tw.lrn_backward(dy, inputs["x"], **problem.settings()),)

    def fill(self, problem: Lrn, name: str, data: str | None) -> Fill:
        # Large enough for the usual alpha to matter, and small enough for squares to fit in float16.
        return Fill(40)
