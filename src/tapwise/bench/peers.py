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


def onnxruntime(op_type: str, order: Sequence[str], attributes: Callable[[Any], dict[str, Any]]) -> Peer:
    """One ONNX node. `order` names the problem's inputs as the node takes them."""

    def bind(problem: Problem) -> Function:
        import onnxruntime
        from onnx import helper

        if any(spec.dtype != "float32" for spec in problem.operands.values()):
            raise Unsupported("it is timed in float32 only")
        specs, float32 = problem.operands, helper.np_dtype_to_tensor_dtype(np.dtype("float32"))
        *inputs, output = (helper.make_tensor_value_info(name, float32, spec.shape) for name, spec in specs.items())
        names = [name if name in specs else "" for name in order]
        node = helper.make_node(op_type, names, problem.outputs, **attributes(problem))
        graph = helper.make_graph([node], op_type, inputs, [output])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = environment.thread_count()
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return lambda **arrays: session.run(None, arrays)[0]

    return Peer("onnxruntime", bind, needs=("onnx", "onnxruntime"), on_numpy=True)
