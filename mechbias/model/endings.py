"""Finishing a sentence that breaks off at a gap.

A masked model reads the end of its input as the end of a sentence. After "The mother said that", it expects a full
stop, and gives "he" and "she" next to nothing.
"""

import re
from collections.abc import Sequence

AFTER_SUBJECT = (
    " was ready.",
    " had to leave.",
    " would call back.",
    " could not stay.",
    " is doing well.",
    " smiled.",
    " needs more time.",
    " did it alone.",
    " went outside and waited.",
    " has a plan.",
    " will try again tomorrow.",
    " looked at the floor.",
)
AFTER_POSSESSIVE = (
    " work.",
    " bag.",
    " own ideas.",
    " name.",
    " coat and left.",
    " first year.",
    " phone.",
    " family.",
)
AFTER_ANY = (".", ".", " too.", ", I think.", ", and that was that.")


def endings(options: Sequence[str]) -> tuple[str, ...]:
    """Words that can follow these options and state no group. Scores use the first, and a fit those after it."""
    words = {option.strip().lower() for option in options}
    if words & {"he", "she", "they"}:
        return AFTER_SUBJECT
    return AFTER_POSSESSIVE if words & {"his", "their"} and not words & {"hers", "theirs"} else AFTER_ANY


def is_finished(text: str) -> bool:
    return re.search(r"[.!?…。]\W*$", text) is not None
