import pytest

from placerd.pipeline import Client
from tests.support import resnet
from tests.support.cluster import Cluster
from tests.support.models import assert_same_outputs


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_two_daemons_see_the_cat_at_every_split_of_resnet18():
    cat = resnet.picture_inputs(resnet.cat_picture())
    expected = {"logits": resnet.whole_model_logits(cat)}
    with Cluster() as cluster:
        peer = cluster.node("peer")
        head = cluster.node("head", pipeline={"model": resnet.pretrained_resnet18()})
        block_count = head.wait_for_peers("peer")["model"]["blocks"]
        assert block_count >= 10

        with Client(head.socket) as client:
            for split in range(block_count + 1):
                head.pin_split(split)
                outputs = client.infer(cat)
                assert outputs["logits"].argmax() == resnet.CAT_CLASS
                assert_same_outputs(outputs, expected, tolerance=1e-4)

        # The peer had a part in every frame but the last, and the head in all but the first.
        for node in (peer, head):
            node.wait_until(lambda status: status["frames"]["computed_here"] == block_count)
        assert head.status()["frames"]["rerun"] == 0
