"""A schema's regular expressions, which are JavaScript's, or Python's from pydantic."""

import re
from collections.abc import Collection, Iterator

ANY_TEXT = r"[\s\S]*"

_ESCAPE = r"""
    \\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w | \\u[0-9a-fA-F]{4} | \\x[0-9a-fA-F]{2}
  | \\[pPux]\{[^}]*\} | \\k<\w+> | \\c[A-Za-z] | \\[1-9]\d* | \\.
"""
_TOKEN = re.compile(
    rf"""{_ESCAPE}
      | \[\^\](?=[*+?{{)$]|\Z) | \[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]  # a class
      | \(\?(?:P=\w+\)|<?[=!]|P?<\w+>|[a-zA-Z-]*[:)])  # a group's opening, or flags
      | \{{[ ]*(?:\d*[ ]*,[ ]*\d+|\d+[ ]*,?)[ ]*\}}  # a count
      | .""",
    re.VERBOSE | re.DOTALL,
)
_CLASS_MEMBER = re.compile(rf"{_ESCAPE} | \[:\w+:\] | .", re.VERBOSE | re.DOTALL)
_STANDS_FOR_MANY = re.compile(r"\\[dDsSwWpP]|\[:")
_FLAGS = re.compile(r"\(\?(?P<on>[a-zA-Z]*)-?(?P<off>[a-zA-Z]*)[:)]")
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BACK_REFERENCE = re.compile(r"\\[1-9k]|\(\?P=")
_ONE_CHARACTER = re.compile(r"\[.*|\\[dDsSwWnrt]|\\[^A-Za-z0-9]|[^\\^$.|?*+(){}]", re.DOTALL)
# Pydantic and llguidance know these, but the validator would read `[:alpha:]` letter by letter.
_POSIX_CLASSES = {
    "[:alnum:]": "0-9A-Za-z",
    "[:alpha:]": "A-Za-z",
    "[:ascii:]": r"\x00-\x7f",
    "[:blank:]": r" \t",
    "[:cntrl:]": r"\x00-\x1f\x7f",
    "[:digit:]": "0-9",
    "[:graph:]": r"!-\x7e",
    "[:lower:]": "a-z",
    "[:print:]": r" -\x7e",
    "[:punct:]": r"!-/:-@\x5b-`\x7b-\x7e",
    "[:space:]": r" \t-\r",
    "[:upper:]": "A-Z",
    "[:word:]": "0-9A-Za-z_",
    "[:xdigit:]": "0-9A-Fa-f",
}


def portable(pattern: str) -> str:
    """The same pattern, in a spelling that the validator and llguidance both read."""
    return "".join(map(_portable_token, _with_dotall_spelled_out(_TOKEN.findall(pattern))))


def _with_dotall_spelled_out(tokens: list[str]) -> Iterator[str]:
    """After `(?s)` a dot matches a newline too, but the validator ignores that flag."""
    is_on = [False]  # in each open group
    for token in tokens:
        if _change_in_depth(token) > 0:
            is_on.append(is_on[-1])
        elif token == ")" and len(is_on) > 1:
            is_on.pop()
        if flags := _FLAGS.fullmatch(token):
            is_on[-1] = (is_on[-1] or "s" in flags["on"]) and "s" not in flags["off"]
        yield r"[\s\S]" if token == "." and is_on[-1] else token


def _portable_token(token: str) -> str:
    if token.startswith("[") and token not in ("[", "[^]"):
        return _portable_class(token)
    if token.startswith("{") and token != "{":
        return token.replace(" ", "").replace("{,", "{0,")
    others = {"[^]": r"[\s\S]", "{": r"\{", "}": r"\}", "]": r"\]", r"\Z": "$", r"\A": "^"}
    return others.get(token) or _portable_escape(token)


def _portable_class(token: str) -> str:
    opening = "[^" if token.startswith("[^") else "["
    members = _CLASS_MEMBER.findall(token[len(opening) : -1])
    spelled: list[str] = []
    for i, member in enumerate(members):
        is_no_range = (
            member == "-"
            and (
                any(map(_STANDS_FOR_MANY.match, members[max(i - 1, 0) : i + 2]))  # as in [\w-.]
                or i in (0, len(members) - 1)
                or "-" in spelled[-2:]
            )
        )
        if is_no_range or member in ("[", "]", "&", "~"):  # in Rust, these combine classes
            spelled.append("\\" + member)
        elif member in _POSIX_CLASSES:
            spelled.append(_POSIX_CLASSES[member])
        else:
            spelled.append(r"\x08" if member == r"\b" else _portable_escape(member))
    return f"{opening}{''.join(spelled)}]"


def _portable_escape(token: str) -> str:
    if re.fullmatch(r"\\u....\\u....", token):  # a surrogate pair
        return bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be")
    if re.fullmatch(r"\\c[A-Za-z]", token):
        return rf"\x{ord(token[2]) % 32:02x}"
    if re.fullmatch(r"\\[<>\x80-\U0010ffff]", token):
        return token[1]
    return r"\x00" if token == r"\0" else token


def for_masks(pattern: str) -> list[str]:
    """Patterns without look-arounds or back references. What matches `pattern` matches them all.

    The first is the pattern with those left out. The others stand for its opening look-aheads.
    """
    tokens = _TOKEN.findall(pattern)
    start = "^" if tokens[:1] == ["^"] else ""
    patterns, i = [_widened(tokens)], len(start)
    while tokens[i : i + 1] in (["(?="], ["(?!"]) and len(_alternatives(tokens)) == 1:
        end = _end_of_group(tokens, i)
        inside = tokens[i + 1 : end]
        if tokens[i] == "(?=":
            patterns.append(f"{start}(?:{_widened(inside)})")
        elif start:
            patterns += filter(None, map(_not_beginning_with, _alternatives(inside)))
        i = end + 1
    return patterns


def is_regular(pattern: str) -> bool:
    """Whether `for_masks` leaves nothing out of it."""
    return not any(
        token in (*_LOOK_AROUNDS, r"\b", r"\B") or _BACK_REFERENCE.match(token)
        for token in _TOKEN.findall(pattern)
    )


def _widened(tokens: list[str]) -> str:
    result, i = [], 0
    while i < len(tokens):
        token = tokens[i]
        if token in _LOOK_AROUNDS:
            token, i = "(?:)", _end_of_group(tokens, i)
        elif token in (r"\b", r"\B"):
            token = "(?:)"
        elif _BACK_REFERENCE.match(token):
            token = f"(?:{ANY_TEXT})"
        elif token == ".":
            token = r"[^\n\r]"  # llguidance's dot would match \r
        result.append(token)
        i += 1
    return "".join(result)


def _not_beginning_with(tokens: list[str]) -> str | None:
    """`^(?!tokens)` without a look-ahead, for the usual shapes."""
    match [token for token in tokens if token != "^"]:
        case [one, "*", "$"] if _ONE_CHARACTER.fullmatch(one):  # not blank
            return f"[^{_in_class(one)}]"
        case [".", "*", one] if _ONE_CHARACTER.fullmatch(one):  # nowhere this character
            return f"^[^{_in_class(one)}]*$"
        case [".", "*", one, two] if one == two and _ONE_CHARACTER.fullmatch(one):  # nor twice
            return f"^(?:{one}?[^{_in_class(one)}])*{one}?$"
        case [*word, "$"] if all(map(_ONE_CHARACTER.fullmatch, word)):
            return "^" + _departing_from(word, ending=r"[\s\S]")
        case [*word, last] if all(map(_ONE_CHARACTER.fullmatch, [*word, last])):
            return "^" + _departing_from(word, ending=f"(?:$|[^{_in_class(last)}])")
    return None


def _departing_from(word: list[str], ending: str) -> str:
    """A text that ends or differs within the word, or else goes on with `ending`."""
    for one in reversed(word):
        ending = f"(?:$|[^{_in_class(one)}]|{one}{ending})"
    return ending


def _in_class(one: str) -> str:
    return re.escape(one) if len(one) == 1 else one  # llguidance's classes may be nested


def other_than(words: Collection[str]) -> str:
    """A pattern for any text but these. It follows their common beginnings, as a trie does."""

    def after(endings: Collection[str]) -> str:
        firsts = {first: rf"\x{{{ord(first):x}}}" for first in sorted({e[0] for e in endings if e})}
        options = [] if "" in endings else ["$"]
        options.append(f"[^{''.join(firsts.values())}]" if firsts else r"[\s\S]")
        for first, escaped in firsts.items():
            options.append(escaped + after([each[1:] for each in endings if each[:1] == first]))
        return f"(?:{'|'.join(options)})"

    return "^" + after(words)


def _end_of_group(tokens: list[str], start: int) -> int:
    depth = 0
    for i in range(start, len(tokens)):
        depth += _change_in_depth(tokens[i])
        if depth == 0:
            return i
    return len(tokens)


def _alternatives(tokens: list[str]) -> list[list[str]]:
    alternatives: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        depth += _change_in_depth(token)
        if token == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(token)
    return alternatives


def _change_in_depth(token: str) -> int:
    return 0 if token.startswith(("\\", "[")) else token.count("(") - token.count(")")
