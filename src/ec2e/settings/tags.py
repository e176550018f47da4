"""How EC2E_TAGS is read."""

import re
import shlex

from ec2e.settings.syntax import unquote

# AWS allows 50 on a resource. The site's and a route's add up, and AWS and EC2E have a few of their own.
MOST_TAGS = 22
_EXPECTED = 'expected Name=value pairs, like CostCenter=1234 Project="Big Science"'
_ALLOWED = r"[\w .:/=+@-]"  # what every service that EC2E uses accepts


def tags(text: str) -> dict[str, str]:
    # Quotes around the whole list are not those of one tag.
    if re.search(r"=.*[\s,][^\s,]+\s*=", unquote(text)):
        text = unquote(text)
    if re.search(r"=\s+[^\s,\"']+\s*=", text):
        raise ValueError(f"a tag has no value: {_EXPECTED}")
    closed_up = re.sub(r"""("[^"]*"|'[^']*')|\s*=\s*""", lambda found: found[1] or "=", text)
    words = shlex.shlex(closed_up, posix=True)
    words.whitespace, words.whitespace_split, words.commenters = " \t\r\n,", True, ""
    found: dict[str, str] = {}
    for word in filter(None, words):
        name, _, value = word.partition("=")
        if not name or not value:
            raise ValueError(f"{word} is not a tag: {_EXPECTED}")
        if name.lower().startswith(("aws:", "ec2e:")):
            raise ValueError(f"names like {name} are reserved")
        if not re.fullmatch(f"{_ALLOWED}{{1,128}}", name) or not re.fullmatch(f"{_ALLOWED}{{1,256}}", value):
            raise ValueError(
                f"in {word}, AWS allows only letters, digits, spaces and _.:/=+@-, "
                "up to 128 in a name and 256 in a value"
            )
        if name.lower() in map(str.lower, found) and found.get(name) != value:
            raise ValueError(f"{name} is given twice")
        found[name] = value
    if len(found) > MOST_TAGS:
        raise ValueError(f"expected at most {MOST_TAGS} tags")
    return found


def as_text(tags: dict[str, str]) -> str:
    """As the knob is written."""
    quoted = ([f'"{word}"' if " " in word else word for word in pair] for pair in sorted(tags.items()))
    return " ".join(map("=".join, quoted))
