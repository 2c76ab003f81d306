from placerd.core.observation import Traffic
from placerd.daemon.status.frame_meter import RECENT_S, FrameMeter


def test_the_frame_rate_falls_to_nothing_when_the_reports_stop():
    meter = FrameMeter()
    meter.add_traffic(Traffic(window_s=1, delivered_frames=30), 0)
    meter.expire(RECENT_S - 1)
    assert meter.status.fps == 30
    meter.expire(RECENT_S)
    assert (meter.status.fps, meter.status.delivered) == (0, 30)
