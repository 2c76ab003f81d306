"""The learning rule: double DQN with a target network, over masked candidates, in PyTorch.

A simulator can also try the candidates that were not chosen. Those comparisons teach the
differences between Q-values with far less noise than a chosen candidate's reward alone.
"""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from placerd.agents.checkpoint import Checkpoint
from placerd.agents.network import (
    HIDDEN_UNITS,
    MAX_CORRECTION,
    OUTPUT_SCALE,
    Floats,
    QNetwork,
    Weights,
)
from placerd.agents.training.replay import Batch, Comparisons
from placerd.agents.training.settings import UpdateSettings

# The network is so small that a second thread costs more than it saves, and spoils repeatability.
torch.set_num_threads(1)
# In a comparison, candidates whose Q-values are about this close to the highest share the choice.
SOFTNESS = 0.02


class QModule(nn.Module):
    """`network.Network`, for batches of shortlists and with gradients."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.first = nn.Linear(weights["first.weight"].shape[1], HIDDEN_UNITS)
        self.second = nn.Linear(HIDDEN_UNITS, HIDDEN_UNITS)
        self.head = nn.Linear(HIDDEN_UNITS, 2)
        self.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    def forward(self, inputs: Tensor, shortfalls: Tensor) -> tuple[Tensor, Tensor]:
        """The Q-values, and the part of them that overrules the cost model's ranking."""
        hidden = self.second(self.first(inputs).relu()).relu()
        value, opinion = (OUTPUT_SCALE * self.head(hidden)).unbind(-1)
        correction = MAX_CORRECTION * ((opinion - opinion[:, :1]) / MAX_CORRECTION).tanh()
        return value[:, :1] + shortfalls + correction, correction


class DoubleDqn:
    """A checkpoint in training."""

    def __init__(self, start: Checkpoint, settings: UpdateSettings) -> None:
        self._start = start
        self._settings = settings
        self._normaliser = start.network.normaliser
        self._updates = start.updates
        self._online = QModule(start.network.weights)
        self._target = copy.deepcopy(self._online).requires_grad_(False)
        self._adam = torch.optim.AdamW(
            self._online.parameters(), weight_decay=settings.weight_decay, fused=True
        )
        if start.updates:
            for name, parameter in self._online.named_parameters():
                self._adam.state[parameter] = {
                    "step": torch.tensor(float(start.updates)),
                    "exp_avg": torch.tensor(start.optimiser[f"exp_avg.{name}"]),
                    "exp_avg_sq": torch.tensor(start.optimiser[f"exp_avg_sq.{name}"]),
                }

    def update(
        self, batch: Batch, comparisons: Comparisons | None = None, *, pace: float = 1.0
    ) -> float:
        """Take one step at `pace` times the learning rate, and return the loss."""
        settings = self._settings

        # One network picks the next candidate and the other values it, so that a lucky
        # overestimate is not both chosen and believed.
        with torch.no_grad():
            following = self._tensors(batch.next_rows)
            online_q, _ = self._online(*following)
            target_q, _ = self._target(*following)
            padding = ~torch.from_numpy(batch.next_offered)
            best = online_q.masked_fill(padding, -torch.inf).argmax(dim=1, keepdim=True)
            future = target_q.gather(1, best).squeeze(1)
            wanted = torch.from_numpy(batch.rewards) + settings.discount * future

        q_values, corrections = self._online(*self._tensors(batch.pairs))
        error = nn.functional.huber_loss(q_values[:, 1], wanted)
        loss = error + settings.trust_in_cost_model * corrections[:, 1].abs().mean()
        if comparisons is not None:
            loss = loss + self._regret(comparisons)

        self._adam.param_groups[0]["lr"] = pace * settings.learning_rate
        self._adam.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(self._online.parameters(), settings.largest_gradient)
        self._adam.step()
        self._updates += 1

        with torch.no_grad():
            for slow, fast in zip(
                self._target.parameters(), self._online.parameters(), strict=True
            ):
                slow.lerp_(fast, settings.target_rate)
        return float(loss.item())

    def _regret(self, comparisons: Comparisons) -> Tensor:
        """What a soft choice by Q-value gives up against the best candidate, as in soft Q-learning.

        It is least when Q-values differ by the mean gains. Unlike a squared error, it spends no
        effort on how poor a poor candidate is, and so stays within the bound on the correction.
        """
        q_values, _ = self._online(*self._tensors(comparisons.rows))
        untried = ~torch.from_numpy(comparisons.tried)
        gains = torch.from_numpy(comparisons.gains).masked_fill(untried, 0)
        log_chances = (q_values / SOFTNESS).masked_fill(untried, -1e4).log_softmax(dim=1)
        losses = gains.amax(dim=1, keepdim=True) - gains + SOFTNESS * log_chances
        regret: Tensor = (log_chances.exp() * losses).sum(dim=1).mean()
        return regret

    def normalise_for(self, rows: Floats) -> None:
        self._normaliser = self._normaliser.including(rows)

    def network(self) -> QNetwork:
        weights = {name: _array(tensor) for name, tensor in self._online.named_parameters()}
        return QNetwork(weights, self._normaliser)

    def checkpoint(self) -> Checkpoint:
        optimiser = {
            f"{moment}.{name}": _array(tensor)
            for name, parameter in self._online.named_parameters()
            for moment, tensor in self._adam.state[parameter].items()
            if moment != "step"
        }
        return replace(
            self._start, network=self.network(), optimiser=optimiser, updates=self._updates
        )

    def _tensors(self, rows: Floats) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self._normaliser(rows)), torch.from_numpy(rows[..., 0])


def _array(tensor: Tensor) -> Floats:
    return np.array(tensor.detach().numpy(), np.float32)
