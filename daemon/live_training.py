"""`placerd train --live`: a policy sets this board's clocks while the user's benchmark runs."""

import contextlib
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict, replace

from placerd.agents.history import RewardMeter
from placerd.agents.training.progress import EpisodeRecord, EpisodeTally
from placerd.agents.training.trainee import Trainee
from placerd.controllers.board import Board
from placerd.core.board import Caps, ClockRequest
from placerd.core.errors import PlacerdError
from placerd.core.objectives import RewardFunction
from placerd.core.observation import Goal
from placerd.core.planner import Planner
from placerd.daemon.config.config import Config
from placerd.daemon.guard_loop import GuardLoop
from placerd.daemon.live_load import AS_FOUND, NODE, LiveLoad
from placerd.support.periodic import Periodic


def train_live(
    trainee: Trainee,
    config: Config,
    command: Sequence[str],
    *,
    runs: int,
    own_reward: RewardFunction | None = None,
) -> Iterator[EpisodeRecord]:
    """Each run is an episode. Learning happens between runs, so that it does not disturb them."""
    steps = 0
    with _guarded_board(config) as guard:
        for number in range(runs):
            run = _BenchmarkRun(trainee, guard, config, own_reward, done=number / runs)
            duration_s, energy_j = run.measure(command)
            steps += run.tally.steps
            loss = trainee.finish_episode(number / runs)
            record = run.tally.record(steps=steps, objective=config.control.objective, loss=loss)
            yield replace(record, duration_s=duration_s, energy_j=energy_j)


@contextlib.contextmanager
def _guarded_board(config: Config) -> Iterator[GuardLoop]:
    config.node.runtime_dir.mkdir(mode=0o750, parents=True, exist_ok=True)
    hardware = asdict(config.hardware)
    caps = Caps(max_power_w=hardware.pop("max_power_w"))
    with Board(runtime_dir=config.node.runtime_dir, **hardware) as board:
        if not board.spec.domains:
            causes = " ".join(map(str, board.problems))
            raise PlacerdError(f"there is no clock here that placerd can set. {causes}")
        guard = GuardLoop(
            board,
            # Twice a period, so that each decision sees a reading taken after the previous one.
            period_s=config.control.period_s / 2,
            limit_c=config.control.temperature_limit_c,
            now_s=time.monotonic(),
            on_tick=lambda _now_s: None,
            caps=lambda: caps,
        )
        guard.sleeper.start()
        try:
            yield guard
        finally:
            guard.sleeper.stop()


class _BenchmarkRun:
    def __init__(
        self,
        trainee: Trainee,
        guard: GuardLoop,
        config: Config,
        own_reward: RewardFunction | None,
        *,
        done: float,
    ) -> None:
        self.tally = EpisodeTally()
        self._trainee = trainee
        self._guard = guard
        self._control = config.control
        self._done = done
        self._load = LiveLoad(Goal(objective=config.control.objective))
        self._planner = Planner()
        self._reward = own_reward or RewardMeter().read
        self._plan = AS_FOUND
        self._decided_s = time.monotonic()
        self._failure: PlacerdError | None = None

    def measure(self, command: Sequence[str]) -> tuple[float, float]:
        """Run the command to its end, and return the seconds and joules that it took."""
        started_s, started_j = time.monotonic(), sum(self._guard.energy_j.values())
        agent = Periodic("agent", self._control.period_s, self._tick)
        agent.start()
        try:
            _run(command)
        finally:
            agent.stop()
            self._guard.post(None, self._control.temperature_limit_c, time.monotonic())
        if self._failure:
            raise self._failure
        return time.monotonic() - started_s, sum(self._guard.energy_j.values()) - started_j

    def _tick(self, now_s: float) -> None:
        if self._failure is None:
            try:
                self._decide(now_s)
            except PlacerdError as error:
                self._failure = error

    def _decide(self, now_s: float) -> None:
        window_s, self._decided_s = now_s - self._decided_s, now_s
        observation = self._load.observe(self._guard.state, self._plan, now_s, window_s)
        reward = self._reward(observation)
        self._planner.observe(observation)
        self._plan = self._trainee.act(observation, self._planner, reward, self._done)
        self.tally.add(self._plan, self._planner, reward)
        clocks = self._plan.clocks.get(NODE)
        request = None if clocks is None else ClockRequest(clocks=clocks, busy=True)
        self._guard.post(request, self._control.temperature_limit_c, now_s)


def _run(command: Sequence[str]) -> None:
    try:
        # Standard output is kept for placerd's own result.
        status = subprocess.run(command, stdout=sys.stderr, check=False).returncode
    except OSError as error:
        raise PlacerdError(f"cannot run {command[0]}: {error.strerror}") from error
    if status:
        raise PlacerdError(
            f"{shlex.join(command)} ended with status {status}, so that run is not learned from"
        )
