"""Training under DDP and FSDP2, in two processes with gloo."""

import contextlib
import datetime
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tapwise as tw
from tests.api.common import randn
from tests.api.ecosystem import Network, assert_all_close, installed

RANKS = 2


def train(model, rank):
    """The change in each parameter. Later steps would go wrong if anything kept an earlier step's weights."""

    def values():
        return [(p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone() for p in model.parameters()]

    before, optimizer = values(), torch.optim.SGD(model.parameters(), lr=0.5)
    for index in range(3):
        optimizer.zero_grad()
        model(randn(2, 4, 6, 7, dtype=torch.float64, seed=RANKS * index + rank)).square().mean().backward()
        optimizer.step()
    return [(new - old).numpy() for new, old in zip(values(), before, strict=True)]


def work(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    tw.configure(algorithm="reference")
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{store}", timeout, RANKS, rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    results = {}
    for name, wrap in ("DDP", DistributedDataParallel), ("FSDP2", lambda model: fully_shard(model, mesh=mesh)):
        for route in "original", "installed", "explicit":
            with installed() if route == "installed" else contextlib.nullcontext() as counts:
                results[name, route] = train(wrap(Network(route == "explicit").double()), rank)
            assert route != "installed" or (counts["own"] and not counts["untouched"])
    distributed.destroy_process_group()
    return results


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ddp_and_fsdp2_reach_the_same_weights(tmp_path):
    with ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        for results in pool.map(work, range(RANKS), [tmp_path / "store"] * RANKS):
            for changes in results.values():
                assert_all_close(changes, results["DDP", "original"], "float64")
