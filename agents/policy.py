"""The one interface of classic, learned and users' own policies."""

from pathlib import Path
from typing import Protocol, runtime_checkable

import msgspec

from placerd.agents import classic
from placerd.core.errors import PlacerdError, PlanError
from placerd.core.names import BUILT_IN_POLICIES
from placerd.core.observation import Observation
from placerd.core.pins import apply_pin
from placerd.core.plan import Plan
from placerd.core.planner import Planner
from placerd.core.validation import check_plan
from placerd.support.user_code import load_module


@runtime_checkable
class Policy(Protocol):
    def decide(self, observation: Observation, planner: Planner) -> Plan:
        """Any valid plan. The planner has seen `observation` already."""
        ...


def is_user_policy(name: str) -> bool:
    """Whether the name has the form `file.py:Class`."""
    return name.rpartition(":")[0].endswith(".py")


def load_policy(name: str, *, seed: int = 0, checkpoint: Path | None = None) -> Policy:
    """A built-in policy by name, or `file.py:Class`, which is made without arguments.

    A user's class that has a `load(path)` method is given the checkpoint, if there is one.
    """
    match name:
        case "dqn":
            from placerd.agents.dqn import DqnPolicy

            return DqnPolicy(checkpoint)
        case "planner":
            return classic.PlannerPolicy()
        case "local":
            return classic.LocalPolicy()
        case "fixed":
            return classic.FixedPolicy()
        case "deal":
            return classic.DealPolicy()
        case "random":
            return classic.RandomPolicy(seed)
        case _ if is_user_policy(name):
            return _load_user_policy(name, checkpoint)
    raise PlacerdError(
        f"there is no policy {name!r}; choose {', '.join(BUILT_IN_POLICIES)} or file.py:Class"
    )


def checked_plan(answer: object, observation: Observation) -> Plan:
    """What a policy returned, as a valid plan that honours the pin, or else PlanError."""
    if not isinstance(answer, Plan):
        raise PlanError(f"a policy must return a Plan, not {type(answer).__name__}")
    try:
        # Structs do not check their fields' types when they are made.
        plan = msgspec.convert(msgspec.to_builtins(answer, enc_hook=_plain_number), Plan)
    except (TypeError, ValueError, msgspec.ValidationError) as error:
        raise PlanError(f"the plan is malformed: {error}") from error
    check_plan(plan, observation)
    return apply_pin(plan, observation)


def _plain_number(value: object) -> object:
    """NumPy's scalars are what a policy's arithmetic tends to produce."""
    if not hasattr(value, "item"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.item()


def _load_user_policy(name: str, checkpoint: Path | None) -> Policy:
    file_name, _, class_name = name.rpartition(":")
    path = Path(file_name)
    if not path.is_file():
        raise PlacerdError(f"the policy file {path} does not exist")
    try:
        policy = getattr(load_module(path, f"placerd_policy_{path.stem}"), class_name)()
        if checkpoint is not None and hasattr(policy, "load"):
            policy.load(checkpoint)
    except (Exception, SystemExit) as error:
        raise PlacerdError(f"cannot load {name}: {type(error).__name__}: {error}") from error
    if not isinstance(policy, Policy):
        raise PlacerdError(f"{name} has no method decide(observation, planner)")
    return policy
