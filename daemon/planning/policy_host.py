"""Runs the head's policy so that it always gets a valid plan, and swaps it on command."""

import logging
from pathlib import Path
from typing import Protocol, runtime_checkable

from placerd.agents.policy import Policy, checked_plan, is_user_policy, load_policy
from placerd.core.errors import PlacerdError
from placerd.core.observation import Observation
from placerd.core.plan import Plan
from placerd.core.planner import Planner
from placerd.core.problem import Problem
from placerd.daemon.children.policy_process import PolicyProcess, StillStartingError
from placerd.daemon.config.config import AgentConfig, Config

log = logging.getLogger(__name__)

FALLBACK = "planner"
# A policy that fails now and then is reported once, not each time.
PROBLEM_CLEARS_AFTER_DECISIONS = 10


class PolicyHost:
    """The policy is asked each period, so it takes over again as soon as it recovers."""

    def __init__(
        self, name: str, checkpoint: Path | None = None, *, policy: Policy | None = None
    ) -> None:
        """`policy` is one that the caller has made already. The host then closes it."""
        self.name = name
        self.active = name
        """The policy that made the last decision."""
        self.policy = policy or _start(name, checkpoint)
        self._failure: Problem | None = None
        self._successes = 0

    def decide(self, observation: Observation, planner: Planner) -> Plan:
        try:
            plan = checked_plan(self.policy.decide(observation, planner), observation)
        except StillStartingError:
            pass
        except Exception as error:
            self._note_failure(error)
        else:
            self._note_success()
            return plan
        self.active = FALLBACK
        return planner.shortlist()[0].plan

    @property
    def problems(self) -> tuple[Problem, ...]:
        own = tuple(getattr(self.policy, "problems", ()))
        return (*own, self._failure) if self._failure else own

    def close(self) -> None:
        if close := getattr(self.policy, "close", None):
            close()

    def _note_success(self) -> None:
        self.active = self.name
        self._successes += 1
        if self._successes >= PROBLEM_CLEARS_AFTER_DECISIONS:
            self._failure = None

    def _note_failure(self, error: Exception) -> None:
        self._successes = 0
        if self._failure:
            return
        cause = str(error)
        if not isinstance(error, PlacerdError):
            log.error("the policy %s raised an exception", self.name, exc_info=error)
            cause = f"{type(error).__name__}: {error}"
        self._failure = Problem(
            code="policy_failed",
            message=f"The policy {self.name} gave way to {FALLBACK}: {cause}.",
            fix="Mend it, or choose another control.policy, and reload.",
        )


def _start(name: str, checkpoint: Path | None) -> Policy:
    if is_user_policy(name):
        return PolicyProcess(name, checkpoint)
    if name == "dqn":
        from placerd.agents.dqn import DqnPolicy

        return DqnPolicy(checkpoint, strict=False)
    return load_policy(name)


@runtime_checkable
class _Learning(Protocol):
    @property
    def loss(self) -> float | None: ...

    def pace(self, observation: Observation) -> None: ...

    def save(self) -> Path: ...


class PolicySlot:
    def __init__(self, config: Config) -> None:
        self._state_dir = config.node.state_dir
        self._choice = (config.control.policy, config.agent)
        self.host = self._make(*self._choice)

    def use(self, name: str, agent: AgentConfig) -> None:
        """If the new policy cannot be made, the old one stays.

        One with a problem is made afresh, since its file may have been mended. A learning one is
        not: it would lose what it has yet to save.
        """
        retry = self.host.problems and not isinstance(self.host.policy, _Learning)
        if retry or (name, agent) != self._choice:
            old, self.host, self._choice = self.host, self._make(name, agent), (name, agent)
            old.close()

    def close(self) -> None:
        self.host.close()

    @property
    def loss(self) -> float | None:
        policy = self.host.policy
        return policy.loss if isinstance(policy, _Learning) else None

    def pace_learning(self, observation: Observation) -> None:
        """Call each period, also when the policy is not asked: a lesson heats the board."""
        if isinstance(policy := self.host.policy, _Learning):
            policy.pace(observation)

    def save_checkpoint(self) -> Path:
        policy = self.host.policy
        if not isinstance(policy, _Learning):
            raise PlacerdError(
                "nothing is being learned; that takes the policy dqn and agent.learn"
            )
        return policy.save()

    def _make(self, name: str, agent: AgentConfig) -> PolicyHost:
        if name == "dqn" and agent.learn:
            from placerd.daemon.children.learner import LearningPolicy

            return PolicyHost(name, policy=LearningPolicy(agent.checkpoint, self._state_dir))
        return PolicyHost(name, agent.checkpoint)
