"""The operators that can be timed, by the name of their forward problem."""

from typing import Any

from tapwise.bench.workload import Workload
from tapwise.bench.workloads import conv, deform, elementwise, lrn, relayout

WORKLOADS: dict[str, Workload[Any]] = {
    workload.problem_type.name: workload
    for workload in (
        conv.Convolution(),
        conv.Transposed(),
        deform.Deform(),
        elementwise.Activations(),
        elementwise.BinaryOperations(),
        lrn.Normalisation(),
        relayout.Copies(),
    )
}
PEER_NAMES = sorted({peer.name for workload in WORKLOADS.values() for peer in workload.peers})
