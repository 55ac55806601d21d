import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tapwise as tw
from tapwise.engine import chooser
from tapwise.engine.options import Options, current
from tests.accuracy import assert_close
from tests.api.common import IMAGE, deform, layer, randn, step


def chosen():
    return tw.plan(tw.activation, tw.Spec(IMAGE, "float32"), "relu").algorithm


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@contextlib.contextmanager
def deterministic_mode(**keywords):
    torch.use_deterministic_algorithms(True, **keywords)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_scopes_nest_and_end_on_errors_too():
    with tw.options(algorithm="reference", workspace_limit=10):
        with pytest.raises(KeyError), tw.options(algorithm=None, require=["deterministic"]):
            assert current() == Options(workspace_limit=10, require=frozenset({"deterministic"}))
            raise KeyError
        assert chosen() == "reference"
    assert chosen() != "reference"


def test_a_scope_binds_one_thread_and_configure_all():
    with tw.options(algorithm="reference"):
        assert on_another_thread(chosen) != "reference"
    tw.configure(algorithm="reference")
    try:
        assert on_another_thread(chosen) == "reference"
        with tw.options(algorithm=None):
            assert chosen() != "reference"
    finally:
        tw.configure(algorithm=None)


def test_a_scope_binds_one_task():
    async def task(name):
        with tw.options(algorithm=name):
            await asyncio.sleep(0)
            return chosen()

    async def both():
        return await asyncio.gather(task("reference"), task("elementwise"))

    assert asyncio.run(both()) == ["reference", "elementwise"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": "fastest"}, "algorithm is 'fastest'.*'reference'"),
        ({"workspace_limit": -1}, "workspace_limit is -1"),
        ({"require": {"quick"}}, "'quick'.*'deterministic'"),
        ({"require": {"naive"}, "exclude": {"naive"}}, "both hold naive"),
        ({"tf32": "yes"}, "tf32 is 'yes'"),
        ({"workspace": 1}, "'workspace'"),
    ],
)
def test_wrong_options_change_nothing(changes, message):
    with pytest.raises(tw.ArgumentError, match=message), tw.options(**changes):
        pass
    with pytest.raises(tw.ArgumentError, match=message):
        tw.configure(**changes)
    assert current() == Options()


def test_a_name_binds_only_the_passes_that_have_it():
    with tw.options(algorithm="gather"):
        assert chosen() == "elementwise"
        assert tw.plan(tw.permute, tw.Spec((4, 4), "float32"), (0, 1)).algorithm == "gather"


def test_the_reference_runs_only_when_it_is_asked_for(device):
    inputs = layer(device)
    with tw.options(require={"naive"}):
        assert chosen() == "reference"
        expected = step(deform, *inputs)
    for actual, wanted in zip(step(deform, *inputs), expected, strict=True):
        assert_close(actual, wanted, "float32")


def test_options_apply_to_a_call_that_has_run_before():
    x = randn(*IMAGE)
    tw.permute(x, (0, 2, 3, 1))
    with tw.options(algorithm="copy"), pytest.raises(tw.NoAlgorithmError) as caught:
        tw.permute(x, (0, 2, 3, 1))
    for part in "relayout float32 cpu", "algorithm='copy'", "copy: ", "transpose: it would run":
        assert part in str(caught.value)


def test_backward_runs_under_the_options_of_its_forward_pass(device, monkeypatch):
    seen, choose = [], chooser.choose

    def spy(problem, options, target):
        seen.append((problem.name, options.workspace_limit))
        return choose(problem, options, target)

    monkeypatch.setattr(chooser, "choose", spy)
    with tw.options(workspace_limit=123_456_789):
        y = tw.lrn(randn(*IMAGE, device=device).requires_grad_(), 5)
    with tw.options(workspace_limit=1):
        on_another_thread(y.sum().backward)
    assert ("lrn_backward", 123_456_789) in seen


def test_the_least_workspace_is_enough_and_no_less_is(device):
    x, offset, w, bias, mask = layer(device)
    out = x.new_zeros(2, 8, 6, 7)

    def attempt(limit):
        with tw.options(workspace_limit=limit):
            return deform(x, offset, w, bias, mask, out=out)

    with pytest.raises(tw.NoAlgorithmError, match="least workspace") as caught:
        attempt(0)
    with pytest.raises(tw.NoAlgorithmError):
        attempt(caught.value.least_workspace - 1)
    assert not out.any()
    assert_close(attempt(caught.value.least_workspace), deform(x, offset, w, bias, mask), "float32")


def test_deterministic_mode_repeats_bit_for_bit():
    with deterministic_mode():
        assert all(map(torch.equal, step(deform, *layer()), step(deform, *layer())))


@pytest.mark.gpu
def test_the_gpus_deformable_input_gradient_is_not_deterministic():
    x, offset, w, bias, mask = layer("cuda")
    step(deform, x, offset, w, bias, mask)
    for scope in deterministic_mode, lambda: tw.options(require={"deterministic"}):
        with scope():
            step(lambda w: deform(x, offset, w, bias, mask), w)
            with pytest.raises(tw.NoAlgorithmError, match="not deterministic"):
                step(deform, x, offset, w, bias, mask)
    with deterministic_mode(warn_only=True), pytest.warns(UserWarning, match="no deterministic algorithm"):
        tw.deform_conv_backward_data(x[:, :8].contiguous(), x, offset, w, mask=mask, padding=1)


def test_two_threads_at_once(device):
    inputs = [[tensor + shift for tensor in layer(device)] for shift in (0, 1)]
    expected = [deform(*arrays) for arrays in inputs]
    threads, start = torch.get_num_threads(), threading.Barrier(2)

    def work(arrays):
        start.wait()
        return [deform(*arrays) for _ in range(50)]

    with ThreadPoolExecutor(2) as pool:
        for results, wanted in zip(pool.map(work, inputs), expected, strict=True):
            assert all(torch.equal(result, wanted) for result in results)
    assert torch.get_num_threads() == threads
