"""Permutations and other strided copies, against PyTorch and NumPy."""

import numpy as np

import tapwise as tw
from tapwise.arrays import kind_of
from tapwise.arrays.kind import Array
from tapwise.arrays.numpy_kind import NUMPY
from tapwise.bench import peers
from tapwise.bench.workload import FORWARD, Function, Peer, Workload
from tapwise.problems.relayout import Relayout


def _is_permute(problem: Relayout) -> bool:
    """Whether the copy just makes `src`, a permuted view, contiguous."""
    return problem.dst == problem.src.dense()


def _pytorch(problem: Relayout) -> Function:
    import torch

    if _is_permute(problem):
        return lambda src: src.clone(memory_format=torch.contiguous_format)
    shape, strides, dtype = problem.dst.shape, problem.dst.strides, getattr(torch, problem.dst.dtype)
    return lambda src: src.new_empty_strided(shape, strides, dtype=dtype).copy_(src.reshape(shape))


def _numpy(problem: Relayout) -> Function:
    allocate, shape = NUMPY.allocator(problem.dst), problem.dst.shape

    def copy(src: Array) -> Array:
        np.copyto(dst := allocate(), src.reshape(shape), casting="unsafe")
        return dst

    return copy


class Copies(Workload[Relayout]):
    problem_type = Relayout
    peers = (Peer("pytorch", _pytorch), peers.compiled(_pytorch), Peer("numpy", _numpy, (), on_numpy=True), peers.COPY)
    passes = (FORWARD,)

    def ours(self, problem: Relayout, on_tensors: bool) -> Function:
        if _is_permute(problem):
            axes = tuple(range(problem.src.ndim))
            return lambda src: tw.permute(src, axes)

        def copy(src: Array) -> Array:
            tw.relayout(src, dst := kind_of("src", src).allocator(problem.dst)())
            return dst

        return copy
