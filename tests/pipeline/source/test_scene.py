import io
import math

import pytest
from PIL import Image

from placerd.pipeline.protocol.description import (
    Description,
    OutputFormat,
    Preprocessing,
    TaskSettings,
)
from placerd.pipeline.protocol.source_messages import SourceScene, SourceSettings
from placerd.pipeline.source.frames import Content, file_content
from placerd.pipeline.source.scene import Scene
from placerd.pipeline.source.video import video_frames
from tests.support.clips import Visit, footage, write_clip

FPS = 5
SIZE = (256, 144)


def described(task="yolo", labels=("person", "car")):
    return Description(
        name="model",
        inputs=(),
        outputs=(),
        task=task,
        labels=dict(enumerate(labels)),
        picture_size=(32, 32),
        preprocessing=Preprocessing(),
        output_format=OutputFormat(),
        settings=TaskSettings(),
    )


class Rig:
    """A live camera's scene, on a clock of its own."""

    def __init__(self, description=None, **keys):
        self.now_s, self.state = 0.0, SourceScene()
        self.description = description or described()
        settings = SourceSettings(uri="rtsp://camera", socket_path="", **keys)
        self.scene = Scene(settings, lambda state: setattr(self, "state", state), self._clock)
        self.scene.begin(self.description)

    def _clock(self):
        return self.now_s

    def show(self, picture=None, result=(), step_s=1 / FPS):
        """Whether the model looked at it."""
        moment = self.scene.advance(None)
        if is_looked_at := self.scene.is_worth_a_look(picture, moment):
            self.scene.note_result(result, moment, self.description)
        self.scene.tick()
        self.now_s += step_s
        return is_looked_at


def people(count):
    return [{"label": "person"}] * count + [{"label": "car"}]


def pictures(**options):
    return (Content(pixels, SIZE) for pixels in footage(SIZE, fps=FPS, **options))


def as_jpeg(content):
    Image.fromarray(content.pixels).save(file := io.BytesIO(), "JPEG")
    return file_content(file.getvalue())


@pytest.mark.parametrize(
    ("noise", "light"),
    [
        (12, lambda _: 1),
        (3, lambda time_s: 1 - time_s / 40),
        (3, lambda time_s: 0.7 + 0.2 * math.sin(time_s / 4)),
        (6, lambda _: 0.2),
    ],
    ids=["noise", "dusk", "clouds", "night"],
)
def test_a_still_scene_is_looked_at_only_now_and_then(noise, light):
    rig = Rig(motion=True)
    looks = [rig.show(each) for each in pictures(seconds=25, noise=noise, light=light)]
    assert [round(n / FPS) for n, look in enumerate(looks) if look] == [0, 10, 20]
    assert rig.state.motion is False


@pytest.mark.parametrize("form", ["H.264", "JPEG"])
@pytest.mark.parametrize(("height_ratio", "light"), [(0.4, 1), (0.12, 1), (0.3, 0.2)])
def test_an_entrance_and_the_exit_are_seen_in_their_first_frames(
    tmp_path, form, height_ratio, light
):
    scene = {"seconds": 12, "visits": [Visit(2, 3.6, height_ratio)], "light": lambda _: light}
    if form == "JPEG":
        frames = map(as_jpeg, pictures(**scene))
    else:
        clip = write_clip(tmp_path / "a.mp4", footage(SIZE, fps=FPS, **scene), fps=FPS)
        frames = (frame.load() for frame in video_frames(str(clip)))
    rig = Rig(motion=True, motion_hold_s=3)
    looks, motion = zip(*((rig.show(each), rig.state.motion) for each in frames), strict=True)
    assert (looks[1:10], motion[:10]) == ((False,) * 9, (False,) * 10)
    assert all(looks[10:20] + motion[10:30])
    assert not any(looks[45:] + motion[-1:])


def test_someone_who_stands_still_stays_counted_through_a_missed_look():
    rig, counts, looks = Rig(motion=True, count=("person",)), [], 0
    for picture in pictures(seconds=45, visits=[Visit(2, 35)]):
        is_missed = 12 < rig.now_s < 30 and not looks
        looked = rig.show(picture, people(2 <= rig.now_s + 0.01 < 35 and not is_missed))
        looks += looked and 12 < rig.now_s < 30
        counts.append(rig.state.counts["person"])
    assert counts[:11] == [0] * 11
    assert set(counts[11 : 39 * FPS]) == {1}
    assert (counts[41 * FPS], looks) == (0, 3)


@pytest.mark.parametrize(
    ("found", "counted"),
    [
        ("1101101111", "1111111111"),
        ("0010001000", "0000000000"),
        ("0011331111111", "0001133333311"),
        ("0101010101", "0001111111"),
        ("2100000000", "2222221000"),
    ],
)
def test_counts_follow_what_lasts(found, counted):
    rig, counts = Rig(count=("person", "car")), ""
    for count in found:
        rig.show(result=people(int(count)), step_s=1)
        counts += str(rig.state.counts["person"])
    assert counts == counted
    assert (rig.state.counts["car"], rig.state.motion) == (1, None)


def test_with_a_frame_a_minute_one_sighting_counts_and_one_miss_does_not():
    rig, counts = Rig(count=("person",)), []
    for count in (0, 1, 0, 1, 0, 0):
        rig.show(result=people(count), step_s=60)
        counts.append(rig.state.counts["person"])
    assert counts == [0, 1, 1, 1, 1, 0]


def test_a_classifier_counts_only_its_best_class():
    rig = Rig(described("classify"), count=("person", "car"))
    rig.show(result=[{"label": "car", "score": 0.6}, {"label": "person", "score": 0.4}])
    assert rig.state.counts == {"person": 0, "car": 1}


def test_a_label_that_the_model_lacks_is_a_fault_and_has_no_count_until_a_swap():
    rig = Rig(count=("Person", "car"))
    assert "'Person' (did you mean 'person'?)" in rig.state.count_fault
    rig.show(result=people(1))
    assert rig.state.counts == {"car": 1}
    rig.description = described(labels=("Person", "car"))
    rig.show(result=people(0))
    assert (rig.state.counts, rig.state.count_fault) == ({"Person": 0, "car": 1}, None)


def test_classes_without_names_are_counted_by_number_and_a_tasks_own_labels_as_they_are():
    assert Rig(described(labels=()), count=("7",)).state.count_fault is None
    assert "only numbers" in Rig(described(labels=()), count=("person",)).state.count_fault
    rig = Rig(described("mine.py:task"), count=("parcel",))
    rig.show(result={"parcel": 1})
    assert (rig.state.counts, "not lists" in rig.state.count_fault) == ({}, True)
    rig.show(result=[{"label": "parcel"}])
    assert (rig.state.counts, rig.state.count_fault) == ({"parcel": 1}, None)
