"""Peers that several operators share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapwise import environment
from tapwise.bench.workload import Function, Peer, Unsupported
from tapwise.problems.problem import Problem

#: Moves as many bytes as the pass must, into a new array.
COPY = Peer("copy", None, needs=())

# Processes that compile ahead share the GPU, so the launch settings that they would pick must not be kept.
_INDUCTOR = {"autotune_local_cache": False, "compile_threads": 1}


def compiled(bind: Callable[[Any], Function]) -> Peer:
    """`torch.compile` of a PyTorch peer, specialised to the row's shapes."""

    def bind_compiled(problem: Problem) -> Function:
        import torch

        torch.compiler.reset()  # or the ninth shape of one function would exceed the limit on recompiling
        return torch.compile(bind(problem), fullgraph=True, dynamic=False, options=dict(_INDUCTOR))

    return Peer("torch.compile", bind_compiled, compiles=True)


def onnx_convolution(problem: Any) -> dict[str, Any]:
    """The attributes that ONNX's convolutions share."""
    window = problem.sizes.window
    sliding = {"strides": window.stride, "pads": window.before + window.after, "dilations": window.dilation}
    return sliding | {"group": problem.sizes.groups}


def onnxruntime(
    op_type: str,
    order: Sequence[str],
    attributes: Callable[[Any], dict[str, Any]],
    constants: Sequence[str] = (),
    followers: Callable[[Any], list[str]] = lambda problem: [],
) -> Peer:
    """One ONNX node, and the unary `followers` after it. `order` names the problem's inputs as the node takes them.

    The `constants` become part of the model at the first call, as weights are, so that it can rearrange them once.
    """

    def bind(problem: Problem) -> Function:
        import onnxruntime
        from onnx import helper, numpy_helper

        if any(spec.dtype != "float32" for spec in problem.operands.values()):
            raise Unsupported("it is timed in float32 only")
        specs, float32 = problem.operands, helper.np_dtype_to_tensor_dtype(np.dtype("float32"))
        variables = [name for name in specs if name not in constants]
        *inputs, output = (helper.make_tensor_value_info(name, float32, specs[name].shape) for name in variables)
        unary = followers(problem)
        results = [*(f"before {name}" for name in unary), output.name]
        names = [name if name in specs else "" for name in order]
        nodes = [helper.make_node(op_type, names, results[:1], **attributes(problem))]
        nodes += [helper.make_node(name, [results[i]], [results[i + 1]]) for i, name in enumerate(unary)]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = environment.thread_count()
        session = None

        def run(**arrays: Any) -> Any:
            nonlocal session
            fixed = {name: arrays.pop(name) for name in constants if name in arrays}
            if session is None:
                weights = [numpy_helper.from_array(array, name) for name, array in fixed.items()]
                graph = helper.make_graph(nodes, op_type, inputs, [output], weights)
                model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
                session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            return session.run(None, arrays)[0]

        return run

    return Peer("onnxruntime", bind, needs=("onnx", "onnxruntime"), on_numpy=True, row_major=True)
