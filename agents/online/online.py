"""Learning while in service: explore a little, have a learner propose weights, and try them out."""

import logging
from collections import deque
from dataclasses import replace

import numpy as np

from placerd.agents.checkpoint import Checkpoint, decode, encode
from placerd.agents.dqn import best_action
from placerd.agents.features import FeatureReader, Situation
from placerd.agents.online.exploration import Explorer
from placerd.agents.online.trial import Trial
from placerd.agents.training.experience import Choice, transition
from placerd.agents.training.lessons import Learner, Lesson, PackedTransition
from placerd.core.observation import Observation
from placerd.core.plan import Plan
from placerd.core.planner import Planner

log = logging.getLogger(__name__)

# Each lesson that brings nothing makes the wait for the next longer, so a cluster with nothing
# left to learn spends little time on trials.
MIN_WAIT_STEPS = 120
MAX_WAIT_STEPS = 1000
WAIT_GROWTH = 1.3


class OnlinePolicy:
    """The `champion` decides, except during the challenger's turns in a trial.

    A challenger is the learner's latest proposal, or a deposed champion that gets one rematch, so
    that a lucky win is rolled back. The first may be given, as newly shipped weights are. Without
    either a learner or a challenger, the champion just decides.
    """

    def __init__(
        self,
        start: Checkpoint,
        learner: Learner | None,
        rng: np.random.Generator,
        challenger: Checkpoint | None = None,
    ) -> None:
        self.champion = start
        self.loss: float | None = None
        self._learner = learner
        self._explorer = Explorer(rng)
        self._reader = FeatureReader()
        self._choice: Choice | None = None
        self._unsent: deque[PackedTransition] = deque(maxlen=MAX_WAIT_STEPS)
        self._wait_steps = float(MIN_WAIT_STEPS)
        self._learning = False
        self._challenger = challenger
        self._rematch = False
        self._trial = Trial()

    @property
    def proven(self) -> Checkpoint:
        """The latest weights that can no longer be rolled back."""
        return self._challenger if self._challenger and self._rematch else self.champion

    def decide(self, observation: Observation, planner: Planner) -> Plan:
        situation = self._reader.read(observation, planner)
        if self._learner is None and self._challenger is None:
            return situation.candidates[best_action(self.champion.network, situation)].plan
        self._take_in(situation)
        if self._learner and self._challenger is None:
            self._consult(self._learner)
        self._choice = Choice(situation, self._choose(situation))
        return self._choice.candidate.plan

    def _choose(self, situation: Situation) -> int:
        if self._challenger is None:
            return self._explorer.vary(best_action(self.champion.network, situation), situation)
        playing = self._challenger if self._trial.challengers_turn else self.champion
        # If both kept a settled plan, the trial could not tell them apart.
        return best_action(playing.network, replace(situation, settled_bonus=0.0))

    def _take_in(self, situation: Situation) -> None:
        latest = transition(self._choice, situation) if self._choice else None
        if latest is None:
            return
        self._unsent.append(PackedTransition.of(latest))
        if self._challenger is not None:
            self._trial.record(situation.reward + situation.readiness)
            if (won := self._trial.challenger_won) is not None:
                self._end_trial(self._challenger, won=won)

    def _consult(self, learner: Learner) -> None:
        if self._learning:
            if proposal := learner.collect():
                self._learning, self.loss = False, proposal.loss
                self._begin_trial(decode(proposal.checkpoint), rematch=False)
        elif len(self._unsent) >= self._wait_steps:
            lesson = Lesson(checkpoint=encode(self.champion), transitions=tuple(self._unsent))
            learner.begin(lesson)
            self._learning = True
            self._unsent.clear()

    def _begin_trial(self, challenger: Checkpoint, *, rematch: bool) -> None:
        self._explorer.end_try()
        self._challenger, self._rematch, self._trial = challenger, rematch, Trial()

    def _end_trial(self, challenger: Checkpoint, *, won: bool) -> None:
        self._challenger = None
        if not won:
            if not self._rematch:
                self._wait_steps = min(WAIT_GROWTH * self._wait_steps, MAX_WAIT_STEPS)
            return
        deposed, self.champion = self.champion, challenger
        if self._rematch:
            log.info("rolled back to the previous weights, which did better in a second trial")
        else:
            log.info("new weights take over: they did %.1f%% better", 100 * self._trial.gain)
            self._wait_steps = MIN_WAIT_STEPS
            self._begin_trial(deposed, rematch=True)
