"""Every link between pages leads somewhere, and the example that they cite shows what they say."""

import re
import subprocess
import sys

import pytest

from tests.docs.samples import PAGES, ROOT


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        assert (page.parent / target).exists()
        if anchor:
            linked = (page.parent / target if target else page).read_text()
            headings = re.findall(r"^#+ (.*)", linked, re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for name in re.findall(r"`((?:\w+/)+\w+\.py)`", text):
        assert (ROOT / name).is_file() or (ROOT / "nibble" / name).is_file()


@pytest.mark.slow
def test_the_broken_sandbox_example_shows_its_alarm():
    done = subprocess.run([sys.executable, ROOT / "examples/broken_sandbox.py"], capture_output=True, text=True)
    assert re.search(r"ALARM at step 3[01] in run, bad since step 30.*\n.*image runner", done.stderr)
