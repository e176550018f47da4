"""transfer_output_remaps."""

import errno
import re

_MAX_DEPTH = 128  # HTCondor's MAX_REMAP_RECURSIONS

# A backslash escapes only the character that would end the part: = in a name, and ; in a target.
_RULE = re.compile(r"((?:\\=|[^=])*+)=((?:\\;|[^;])*+);?")
_BLANK = " \r\f\v"


def parse(text: str) -> dict[str, str]:
    """Of two rules for one name the first wins."""
    text = text.replace("\t", "").replace("\n", "")
    rules: dict[str, str] = {}
    position = 0
    while rule := _RULE.match(text, position):
        rules.setdefault(rule[1].replace("\\=", "=").strip(_BLANK), rule[2].replace("\\;", ";").strip(_BLANK))
        position = rule.end()
    return rules


def apply(rules: dict[str, str], name: str, depth: int = 0) -> str:
    """A target is remapped in its turn, and a directory takes its contents along."""
    if depth > _MAX_DEPTH:
        raise OSError(errno.EPERM, "The remaps form a cycle")
    if name in rules:
        return apply(rules, rules[name], depth + 1)
    parent, slash, base = name.rpartition("/")
    return f"{apply(rules, parent, depth + 1)}/{base}" if slash else name
