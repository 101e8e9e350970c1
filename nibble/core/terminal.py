"""Makes untrusted text safe to print, so that it cannot move the cursor, retitle a window or hide a line."""

import re

_CONTROL = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]"  # colours and cursor movement
    r"|(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x9c\n]*(?:\x07|\x1b\\|\x9c)"  # titles, links, clipboard
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
    r"|[\u202a-\u202e\u2066-\u2069]"  # overrides of the direction of text
)
_SURROGATE = re.compile("[\ud800-\udfff]")


def plain(text: str) -> str:
    """Returns `text` without terminal control codes, but keeps newlines and tabs.

    It does not escape the `[markup]` of the rich library, so wrap the result in `rich.text.Text` to print it there.
    """
    return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", _CONTROL.sub("", text))


def one_line(text: str) -> str:
    """Returns `text` without control codes and with spaces for line breaks, so that it prints as exactly one line."""
    return re.sub(r"[\n\t\u2028\u2029]", " ", plain(text))
