import random
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from placerd.core.latencies import LATENCY_BUCKETS_S, bin_of, bucket_counts, percentile
from placerd.core.observation import Traffic


def test_binned_latencies_give_the_percentile_within_2_percent_and_the_buckets_exactly():
    rng = random.Random(0)
    latencies_s = [rng.lognormvariate(-3, 2) for _ in range(2000)] + list(LATENCY_BUCKETS_S)
    binned = tuple(Counter(map(bin_of, latencies_s)).items())
    true_s = np.quantile(latencies_s, 0.95, method="inverted_cdf")
    assert true_s <= percentile(binned, 0.95) <= 1.021 * true_s
    within = [sum(s <= bound_s for s in latencies_s) for bound_s in (*LATENCY_BUCKETS_S, np.inf)]
    assert np.cumsum(bucket_counts(binned)).tolist() == within


def test_no_frames_have_no_percentile_and_any_latency_has_a_bin():
    assert percentile((), 0.95) is None
    assert bin_of(0) == pytest.approx(1e-4)
    assert bin_of(1e9) > 3600


def test_the_planner_sees_a_capped_load_as_if_clients_kept_to_the_cap():
    counted = Traffic(window_s=2, offered_frames=50, delivered_frames=4, waiting_s=2.5, held_s=2)
    assert counted.within(2) == replace(counted, offered_frames=4, waiting_s=0.5, held_s=0)
    assert counted.within(10).offered_frames == 20
