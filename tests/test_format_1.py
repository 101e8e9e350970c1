"""format-1.zip is a sealed run of format 1, with a resume, a rewind and an outage. It is never made again."""

from pathlib import Path

import nibble
from tests.core.ledger.samples import column, rows

RUN = Path(__file__).with_name("format-1.zip")
KEY = "example.org/format-1+3dc03524+AWpPWz8iUARzuFbyVpUUI01MX+v3FeP1l5Th8ajxic9b"


def test_it_verifies():
    verdict = nibble.open(RUN).verify(KEY, deep=True)
    assert (verdict.ok, verdict.problems, verdict.outcomes) == (True, [], {"completed": 136, "sandbox_error": 24})
    assert verdict.root == "076e94c6f28251e00cfbab04d4dc5495d7cc27d206b61c597269d835f2858293"
    assert (verdict.env[:16], verdict.config[:16]) == ("15a2f6e7046fcb49", "ff6590aef7b26278")


def test_every_table_reads_as_it_was_written():
    totals = "select trained, reason, count(*), sum(reward), sum(reported_reward) from rollouts group by all order by 1"
    assert rows(RUN, totals) == [
        (False, "superseded", 32, 16, None),
        (True, None, 104, 56, None),
        (None, None, 24, None, 0),
    ]
    one = "select prompt, completion, advantage, token_ids[1], token_logprobs[2] from rollouts order by id limit 1"
    assert rows(RUN, one) == [("1+0?", "1", 0.5, 7, -0.25)]
    assert column(RUN, "select step from steps") == [1, 2, 3, 4]
    assert rows(RUN, "select prompt ->> '$[0].content', parts['exact'] from eval_rollouts") == [("é?", 1)]
    assert rows(RUN, "select step, accuracy_low from evals") == [(4, 0.2)]
    assert rows(RUN, "select step, failed, checkpoint from alarms") == [(4, 24, "checkpoints/step-000002")]
    assert rows(RUN, "select kind, message from events") == [("note", "the end")]
    assert column(RUN, "select count(*) from canaries where reward = original_reward") == [18]


def test_it_has_a_report(tmp_path):
    assert "return float(answer == reference)" in nibble.open(RUN).write_report(tmp_path).read_text()
