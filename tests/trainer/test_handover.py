"""The driver's side of a weight update, with no process. NCCL itself needs GPUs."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from nibble.config.settings import Settings
from nibble.trainer import messages as m
from nibble.trainer.weight_sync.coordinator import Handover

PROBE = np.zeros(3, np.float32)


def started(transfer, in_place=False):
    job = SimpleNamespace(
        plan=SimpleNamespace(transfer=transfer, tensor_parallel=2, learns_in_place=lambda _: in_place),
        settings=Settings(),
    )
    sent = {0: [], 1: []}
    crew = SimpleNamespace(engines={number: SimpleNamespace(send=sent[number].append) for number in sent})
    handover = Handover(job, crew, Mock(), Mock())
    handover.was_loaded(0, m.UNKNOWN, PROBE)
    assert handover.free == (not handover.pushes)
    handover.was_loaded(1, m.UNKNOWN, PROBE)
    assert handover.publish(0).new_group == (2 if handover.pushes else 0)
    handover.was_published(m.WeightsPublished(PROBE))
    assert handover.version == m.UNKNOWN  # no rollout starts until the route has been shown to work
    for number in sent:
        handover.was_loaded(number, 0, PROBE)
        sent[number].clear()
    assert handover.version == 0
    return handover, sent


def test_the_run_goes_on_while_an_engine_is_replaced_and_its_weights_are_not_overwritten():
    handover, sent = started("memory")
    handover.was_lost(1)
    handover.publish(1)
    handover.was_loaded(1, 0, PROBE)
    assert sent[1] == []  # the learner is writing them
    handover.was_published(m.WeightsPublished(PROBE))
    handover.was_loaded(0, 1, PROBE)
    assert (handover.version, handover.serving, handover.free, sent[1]) == (1, {0}, False, [m.LoadWeights(1)])
    handover.was_loaded(1, 1, PROBE)
    assert (handover.serving, handover.free) == ({0, 1}, True)


def test_an_engine_that_dies_as_shared_weights_are_offered_does_not_strand_the_others():
    handover, sent = started("memory", in_place=True)
    handover.publish(1)
    handover.was_lost(1)
    handover.relay(offer := m.Broadcast(m.Layout([], [], []), None))
    assert sent == {0: [m.LoadWeights(1, offer)], 1: []}


@pytest.mark.parametrize(("own", "sent", "warned"), [(0.004, 0.004, False), (0.004, 0.12, True), (0.3, 0.004, False)])
def test_a_first_transfer_that_spoils_the_weights_is_not_taken_for_rounding(own, sent, warned):
    plan = SimpleNamespace(transfer="files", tensor_parallel=1, learns_in_place=lambda _: False)
    job, crew, journal = SimpleNamespace(plan=plan, settings=Settings()), SimpleNamespace(engines={0: Mock()}), Mock()
    handover = Handover(job, crew, journal, Mock())
    handover.was_loaded(0, m.UNKNOWN, PROBE + own)
    handover.publish(0)
    handover.was_published(m.WeightsPublished(PROBE))
    handover.was_loaded(0, 0, PROBE + sent)
    assert journal.tell.called == warned


def test_a_pushed_version_gives_each_engine_its_ranks_and_a_new_engine_a_new_group():
    handover, sent = started("nccl")
    assert handover.publish(1).new_group == 0
    handover.relay(m.Broadcast(m.Layout([], [], []), m.Rendezvous("host", 1, 5)))
    assert [sent[number][0].weights.rendezvous.rank_offset for number in sent] == [1, 3]
    handover.was_loaded(0, 1, PROBE)
    assert (handover.is_receiving(0), handover.is_receiving(1)) == (False, True)
    handover.was_published(m.WeightsPublished(PROBE))
    handover.was_loaded(1, 1, PROBE)
    assert (handover.version, handover.owed) == (1, False)
    handover.was_lost(1)
    handover.was_loaded(1, 0, PROBE)
    assert (handover.version, handover.owed, len(sent[1])) == (1, True, 1)
    assert handover.publish(1).new_group == 2
    handover.was_published(m.WeightsPublished(PROBE))
    for number in sent:
        handover.was_loaded(number, 1, PROBE)
    assert (handover.serving, handover.owed, handover.publish(2).new_group) == ({0, 1}, False, 0)
