"""The head's current policy, which commands and reloads can swap."""

from pathlib import Path
from typing import Protocol, runtime_checkable

from placerd.core.errors import PlacerdError
from placerd.core.observation import Observation
from placerd.daemon.config.config import AgentConfig, Config
from placerd.daemon.planning.policy_host import PolicyHost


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
