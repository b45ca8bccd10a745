"""One spelling for class names that look the same."""

import re
import unicodedata
from functools import lru_cache

_INVISIBLE = re.compile("[\0\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


@lru_cache(maxsize=4096)
def class_name(text: str) -> str:
    """Any run of any spaces is one space, any hyphen is the plain one, and invisible marks are dropped."""
    visible = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    return " ".join(re.sub("[\u2010\u2011]", "-", visible).split())
