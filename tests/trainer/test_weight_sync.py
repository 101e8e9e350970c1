"""The orchestrator's side of a weight update, with no process. NCCL itself needs GPUs."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from nibble.trainer import messages as m
from nibble.trainer.placement.plan import Plan
from nibble.trainer.weight_sync.coordinator import WeightSync

PROBE = np.zeros(3, np.float32)


class PartOfAPlan(SimpleNamespace):
    needs_learner = Plan.needs_learner


def started(transfer, in_place=False):
    plan = PartOfAPlan(transfer=transfer, tensor_parallel=2, learns_in_place=lambda _: in_place)
    sent = {0: [], 1: []}
    engines = {number: SimpleNamespace(send=sent[number].append) for number in sent}
    sync = WeightSync(plan, None, engines, Mock(), Mock())
    sync.on_loaded(0, m.UNKNOWN, PROBE)
    assert sync.can_publish == (not sync.needs_learner)
    sync.on_loaded(1, m.UNKNOWN, PROBE)
    assert sync.begin(0).new_group == (2 if sync.needs_learner else 0)
    sync.on_published(m.WeightsPublished(PROBE))
    assert sync.serving_version == m.UNKNOWN  # no rollout starts until the route has been shown to work
    for number in sent:
        sync.on_loaded(number, 0, PROBE)
        sent[number].clear()
    assert sync.serving_version == 0
    return sync, sent


def test_the_run_goes_on_while_an_engine_is_replaced_and_its_weights_are_not_overwritten():
    sync, sent = started("memory")
    sync.on_lost(1)
    sync.begin(1)
    sync.on_loaded(1, 0, PROBE)
    assert sent[1] == []  # the learner is writing them
    sync.on_published(m.WeightsPublished(PROBE))
    sync.on_loaded(0, 1, PROBE)
    assert (sync.serving_version, sync.serving, sync.can_publish, sent[1]) == (1, {0}, False, [m.LoadWeights(1)])
    sync.on_loaded(1, 1, PROBE)
    assert (sync.serving, sync.can_publish) == ({0, 1}, True)


def test_an_engine_that_dies_as_shared_weights_are_offered_does_not_strand_the_others():
    sync, sent = started("memory", in_place=True)
    sync.begin(1)
    sync.on_lost(1)
    sync.on_broadcast(offer := m.Broadcast(m.Layout([], [], []), None))
    assert sent == {0: [m.LoadWeights(1, offer)], 1: []}


@pytest.mark.parametrize(("own", "sent", "warned"), [(0.004, 0.004, False), (0.004, 0.12, True), (0.3, 0.004, False)])
def test_a_first_transfer_that_spoils_the_weights_is_not_taken_for_rounding(own, sent, warned):
    plan = PartOfAPlan(transfer="files", tensor_parallel=1, learns_in_place=lambda _: False)
    on_checked = Mock()
    sync = WeightSync(plan, None, {0: Mock()}, Mock(), on_checked)
    sync.on_loaded(0, m.UNKNOWN, PROBE + own)
    sync.begin(0)
    sync.on_published(m.WeightsPublished(PROBE))
    sync.on_loaded(0, 0, PROBE + sent)
    assert (on_checked.call_args.args[-1] is not None) == warned


def test_a_pushed_version_gives_each_engine_its_ranks_and_a_new_engine_a_new_group():
    sync, sent = started("nccl")
    assert sync.begin(1).new_group == 0
    sync.on_broadcast(m.Broadcast(m.Layout([], [], []), m.Rendezvous("host", 1, 5)))
    assert [sent[number][0].weights.rendezvous.rank_offset for number in sent] == [1, 3]
    sync.on_loaded(0, 1, PROBE)
    assert (sync.learner_waits_for(0), sync.learner_waits_for(1)) == (False, True)
    sync.on_published(m.WeightsPublished(PROBE))
    sync.on_loaded(1, 1, PROBE)
    assert (sync.serving_version, sync.engine_waits) == (1, False)
    sync.on_lost(1)
    sync.on_loaded(1, 0, PROBE)
    assert (sync.serving_version, sync.engine_waits, len(sent[1])) == (1, True, 1)
    assert sync.begin(1).new_group == 2
    sync.on_published(m.WeightsPublished(PROBE))
    for number in sent:
        sync.on_loaded(number, 1, PROBE)
    assert (sync.serving, sync.engine_waits, sync.begin(2).new_group) == ({0, 1}, False, 0)
