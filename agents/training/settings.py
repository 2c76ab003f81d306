"""The numbers that steer learning. `placerd train --set` changes any of them."""

from typing import Annotated

from msgspec import Meta, Struct

Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=1000)]
Steps = Annotated[int, Meta(ge=1, le=10**9)]


class UpdateSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    learning_rate: Positive = 1e-3
    discount: Annotated[float, Meta(ge=0, lt=1)] = 0.8
    """The agent looks about 1 / (1 - discount) periods ahead; the cost model looks further."""
    batch_size: Annotated[int, Meta(ge=1, le=65_536)] = 128
    replay_size: Annotated[int, Meta(ge=1, le=1_000_000)] = 50_000
    target_rate: Share = 0.02
    """How far the target network moves towards the trained one at each update."""
    trust_in_cost_model: Share = 0.05
    """The price of overruling the cost model, which keeps noise from reordering candidates."""
    weight_decay: Annotated[float, Meta(ge=0, le=10)] = 0.0
    largest_gradient: Positive = 1.0


class TrainingSettings(UpdateSettings, frozen=True, kw_only=True):
    """For the simulator. The defaults rebuild the shipped weights."""

    weight_decay: Annotated[float, Meta(ge=0, le=10)] = 1.0
    """Keeps the network from learning single bursts by heart."""
    learning_rate: Positive = 2e-3
    seed: Annotated[int, Meta(ge=0)] = 0
    steps: Steps = 100_000
    episode_steps: Steps = 100
    """Control periods before the next scenario is drawn."""
    steps_per_update: Steps = 8
    first_exploration: Share = 0.15
    last_exploration: Share = 0.03
    """The share of random choices falls from the first to the last in a straight line."""
