"""A user's own policy, in a process where hanging, crashing or importing torch harms nothing.

`PolicyProcess` is the daemon's end. Run as a module, this file is the other.
"""

import logging
import threading
import time
from pathlib import Path

from msgspec import Struct

from placerd.agents.policy import Policy, checked_plan, load_policy
from placerd.core.errors import PlacerdError
from placerd.core.observation import Observation
from placerd.core.plan import Plan
from placerd.core.planner import Planner
from placerd.support.child import Child, connect_to_parent

log = logging.getLogger(__name__)

# The agent's loop also renews the peers' leases, so it cannot wait for long.
ANSWER_WITHIN_S = 0.5
RESTART_AFTER_S = 10.0
# Importing torch takes most of a minute from an SD card.
START_WITHIN_S = 120.0


class StillStartingError(PlacerdError):
    """The policy has not failed; it is only not loaded yet."""


class _Settings(Struct, frozen=True):
    name: str
    checkpoint: str | None


class _Question(Struct, frozen=True):
    number: int
    observation: Observation


class _Answer(Struct, frozen=True):
    """Number 0 answers the settings: the policy is loaded, or it says why not."""

    number: int
    plan: Plan | None = None
    error: str | None = None


class PolicyProcess:
    def __init__(
        self,
        name: str,
        checkpoint: Path | None,
        *,
        answer_within_s: float = ANSWER_WITHIN_S,
        restart_after_s: float = RESTART_AFTER_S,
    ) -> None:
        self._answer_within_s = answer_within_s
        self._restart_after_s = restart_after_s
        self._changed = threading.Condition()
        self._asked = 0
        self._asked_s = time.monotonic()
        self._answer: _Answer | None = None
        """The latest. None while the process starts."""
        self._ended: str | None = None
        self._child = Child(
            __spec__.name,
            settings=_Settings(name, str(checkpoint) if checkpoint else None),
            event_type=_Answer,
            on_event=self._on_answer,
            on_exit=self._on_exit,
        )
        self._child.start()

    def decide(self, observation: Observation, planner: Planner) -> Plan:
        """The process has a planner of its own, which sees the same observations."""
        with self._changed:
            self._check_idle()
            self._asked, self._asked_s = self._asked + 1, time.monotonic()
            self._child.order(_Question(self._asked, observation))
            self._changed.wait_for(self._is_over, self._answer_within_s)
            answer = self._answer
            if answer is None or answer.number != self._asked:
                raise PlacerdError(self._ended or f"no answer in {self._answer_within_s:g} s")
        if answer.plan is None:
            raise PlacerdError(answer.error)
        return answer.plan

    def close(self) -> None:
        self._child.stop()

    def _is_over(self) -> bool:
        return self._answer is None or self._answer.number == self._asked

    def _check_idle(self) -> None:
        """Raise unless the process is waiting for a question. Restart it if it is stuck."""
        waited_s = time.monotonic() - self._asked_s
        if self._answer is None:
            if waited_s > START_WITHIN_S:
                self._child.kill()
            raise PlacerdError(self._ended) if self._ended else StillStartingError()
        if self._answer.number == 0 and self._answer.error:
            raise PlacerdError(self._answer.error)
        if self._answer.number != self._asked:
            if waited_s > self._restart_after_s:
                self._child.kill()
            raise PlacerdError(f"no answer in {waited_s:.0f} s")

    def _on_answer(self, answer: _Answer) -> None:
        with self._changed:
            self._answer, self._ended = answer, None
            self._changed.notify_all()

    def _on_exit(self, status: int) -> None:
        with self._changed:
            self._answer, self._ended = None, f"its process ended with status {status}"
            # The next process must not be handed the question that this one died of.
            self._asked, self._asked_s = 0, time.monotonic()
            self._child.order(None)
            self._changed.notify_all()


def _answer(question: _Question, policy: Policy, planner: Planner, logged: set[str]) -> _Answer:
    observation = question.observation
    try:
        planner.observe(observation)
        plan = checked_plan(policy.decide(observation, planner), observation)
    except PlacerdError as error:
        return _Answer(question.number, error=str(error))
    except Exception as error:
        kind = type(error).__name__
        if kind not in logged:
            logged.add(kind)
            log.exception("the policy raised an exception")
        return _Answer(question.number, error=f"{kind}: {error}")
    return _Answer(question.number, plan)


def main() -> None:
    channel = connect_to_parent()
    settings = channel.receive(_Settings)
    try:
        checkpoint = Path(settings.checkpoint) if settings.checkpoint else None
        policy = load_policy(settings.name, checkpoint=checkpoint)
    except PlacerdError as error:
        # Loading it again would fail again, so the process stays, to say nothing more.
        channel.send(_Answer(0, error=str(error)))
        threading.Event().wait()
        return
    channel.send(_Answer(0))
    planner, logged = Planner(), set[str]()
    for question in channel.messages(_Question):
        channel.send(_answer(question, policy, planner, logged))


if __name__ == "__main__":
    main()
