import threading
import time

import pytest
import torch.distributed as dist

import stagewise as sw
from stagewise.errors import RankLost
from stagewise.transport.bulletin import InStore
from stagewise.transport.pulse import Activity, Heart, Monitor


def test_a_rank_that_stops_right_after_planning_gets_only_the_timeout():
    bulletin, activity = InStore(dist.HashStore(), 1), Activity(timeout=0.2)
    heart, monitor = Heart(bulletin, 0, activity), Monitor(bulletin, 0.2)
    with activity.unhurried():
        heart.stop()
        monitor.check()
        time.sleep(0.4)
        monitor.check()
    monitor.check()
    time.sleep(0.4)
    with pytest.raises(sw.RankError, match="silent"):
        monitor.check()


def test_a_store_that_stops_answering_holds_nobody_up():
    class Far:
        def __getattr__(self, name):
            return lambda *args: reachable.wait() and getattr(store, name)(*args)

    store, reachable = dist.HashStore(), threading.Event()
    bulletin = InStore(Far(), 1)
    Monitor(bulletin, 60).check()
    with pytest.raises(sw.RankError, match=r"store.*cut off") as caught:
        Monitor(bulletin, 0.2).check()
    assert caught.value.rank == bulletin.first_loss(RankLost(3, "Rank 3 has gone.")).rank == 0
    reachable.set()
    bulletin.post(0, [0, 60, "", "", -1])
    Monitor(bulletin, 0.2).check()
