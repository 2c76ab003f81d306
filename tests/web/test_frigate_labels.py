from placerd.web.frigate_labels import FrigateLabels

OLD, NEW = {0: "person", 1: "cat"}, {0: "cat", 1: "person"}


def test_other_classes_are_wrong_until_frigate_restarts_and_a_timeout_is_no_restart():
    labels = FrigateLabels(timeout_s=0.2)
    labels.note_greeting(0)
    labels.note_frame(10)
    assert labels.match(OLD)
    assert not labels.match(NEW)
    labels.note_greeting(10.3)
    assert not labels.match(NEW)
    labels.note_greeting(20)
    assert labels.match(NEW)
    assert not labels.match(OLD)
