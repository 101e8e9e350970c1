"""docs/settings.md is made from the code. `python -m tests.docs.test_settings_page` writes it."""

import json

from nibble.config.validation import fields
from tests.docs.samples import ROOT

PAGE = ROOT / "docs/settings.md"
RULE = "| --- | --- | --- |\n"


def generated():
    rows = (
        f"| `{name}` | {'' if field.default is None else f'`{json.dumps(field.default)}`'} | {field.description} |\n"
        for name, field in fields()
    )
    return PAGE.read_text().partition(RULE)[0] + RULE + "".join(rows)


def test_the_page_says_what_the_code_does():
    assert PAGE.read_text() == generated()


if __name__ == "__main__":
    PAGE.write_text(generated())
