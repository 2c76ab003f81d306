"""The learner process: the only one of the daemon's that imports PyTorch."""

import os

import numpy as np

from placerd.agents.training.lessons import Lesson
from placerd.support.child import connect_to_parent, volunteer_for_oom_kill


def main() -> None:
    channel = connect_to_parent()
    _yield_to_everything()
    # Importing torch takes seconds of CPU, so it too waits for an idle core.
    from placerd.agents.training.trainer import LessonTaker

    learner = LessonTaker(np.random.default_rng(channel.receive(int)))
    for lesson in channel.messages(Lesson):
        learner.begin(lesson)
        channel.send(learner.collect())


def _yield_to_everything() -> None:
    """The last to get a CPU, and the first to go when memory runs out."""
    os.nice(19)
    volunteer_for_oom_kill()


if __name__ == "__main__":
    main()
