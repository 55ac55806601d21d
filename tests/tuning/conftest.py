"""Made-up algorithms for ReLU on a made-up clock, so that no test depends on a real time."""

import numpy as np
import pytest

import tapwise as tw
from tapwise.backends import catalogue
from tapwise.backends.algorithm import REPRODUCIBLE, Solver
from tapwise.engine import cache, chooser, selection, timing
from tapwise.ops.operator import OPERATORS


def forget():
    """Leaves only what another process would find."""
    selection._select.cache_clear()
    chooser.choose.cache_clear()
    OPERATORS[tw.activation]._calls.clear()


class Relu(Solver):
    """Each configuration is the seconds that a run takes."""

    def __init__(self, world, name, *seconds, workspace=0, attributes=REPRODUCIBLE, result=None):
        self.world, self.name, self.seconds, self.workspace, self.promises = world, name, seconds, workspace, attributes
        self.result = result or (lambda x: np.maximum(x, 0))

    def configs(self, problem, target):
        return self.seconds

    def attributes(self, problem, config):
        return self.promises

    def schedule(self, problem, config, schedule):
        schedule.scratch([self.workspace], "uint8")

        def step(frame):
            self.world.now += config
            self.world.runs.append((self.name, config))
            if (y := self.result(frame.kind.read(frame.arrays[0], problem.x))) is not None:
                frame.kind.write(frame.arrays[1], problem.y, y)

        schedule.add(step)


class World:
    def __init__(self, folder):
        self.folder, self.algorithms, self.now, self.runs = folder, {}, 0.0, []

    def add(self, name, *seconds, **traits):
        self.algorithms[name] = Relu(self, name, *seconds, **traits)

    def time(self, calls):
        start = self.now
        for call in calls:
            call()
        return self.now - start

    def choice(self, shape=(8, 100), **options):
        """The algorithm that a new process would plan."""
        forget()
        self.runs.clear()
        with tw.options(**options):
            return tw.plan(tw.activation, tw.Spec(shape, "float32"), "relu").algorithm


@pytest.fixture
def world(monkeypatch, tmp_path):
    made, listed = World(tmp_path / "tuning"), catalogue.algorithms_for
    monkeypatch.setattr(catalogue, "algorithms_for", lambda p: made.algorithms | {"reference": listed(p)["reference"]})
    monkeypatch.setattr(timing.HostClock, "time", made.time)
    monkeypatch.setattr(cache, "folder", lambda: made.folder)
    monkeypatch.setattr(cache, "_unsaved", {})
    forget()
    yield made
    forget()
