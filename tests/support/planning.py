"""Drives a planner through made-up periods."""

from msgspec.structs import replace

from placerd.core.observation import StageSample, Traffic
from placerd.core.planner import Planner
from tests.support.observations import make_observation

FLAT_OUT = Traffic(window_s=1.0, offered_frames=10, delivered_frames=10, blocked_s=1.0)


def planner_for(observation):
    planner = Planner()
    planner.observe(observation)
    return planner


def best_for(*args, **fields):
    return planner_for(make_observation(*args, **fields)).shortlist()[0]


def steady_load(fps, latency_s=0.3):
    return Traffic(
        window_s=1.0, offered_frames=fps, delivered_frames=fps, latency_s=fps * latency_s
    )


def stage_times(*stages, frames=10):
    """A window in which each (node, start, end, ms) ran that many frames."""
    samples = tuple(
        StageSample(node=node, start=start, end=end, frames=frames, compute_s=frames * ms / 1000)
        for node, start, end, ms in stages
    )
    return replace(FLAT_OUT, stages=samples)


class Periods:
    """Each `run` is some seconds in which the planner's choices are put in force."""

    def __init__(self):
        self.planner = Planner()
        self.plans = []

    def run(self, count, *args, **fields):
        for _ in range(count):
            in_force = {"plan": self.plans[-1]} if self.plans else {}
            defaults = {"time_s": float(len(self.plans)), "traffic": FLAT_OUT} | in_force
            self.planner.observe(make_observation(*args, **(defaults | fields)))
            self.plans.append(self.planner.shortlist()[0].plan)
        return self.planner.shortlist()[0]
