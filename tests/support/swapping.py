"""Load on a model that reloads keep swapping, with each answer checked against its revision."""

from tests.support.load import DISTINCT_FRAMES, Load
from tests.support.models import assert_same_outputs, whole_model


class SwapLoad(Load):
    """Each answer must be that of one of `files`, and of the same one throughout a revision."""

    def __init__(self, socket, files, **options):
        super().__init__(socket, files[0], **options)
        self.answered_by = []
        """The index of the file, for each run of answers from one revision."""
        by_file = [list(map(whole_model(file), self._frames)) for file in files]
        self._expected = [[each[n] for each in by_file] for n in range(DISTINCT_FRAMES)]
        self._revision = None

    def _compare(self, answer, expected):
        if answer.revision != self._revision:
            self._revision = answer.revision
            self.answered_by.append(
                min(range(len(expected)), key=lambda n: _gap(answer, expected[n]))
            )
        assert_same_outputs(answer, expected[self.answered_by[-1]])


def _gap(answer, expected):
    return sum(abs(answer[name] - array).sum() for name, array in expected.items())


def reload_and_wait(head, name):
    """Returns the model's state once its files have been swapped in, refused or found the same."""
    head.command("reload")
    return head.wait_until(lambda s: not s["models"][name]["swapping"])["models"][name]
