"""Error messages without absolute paths, which would tell readers about the author's machine."""

import re

FOLDER = "[path]"
"""Stands for a path that does not end in the name of a file."""

_START = r"""(?:
    (?<![\w/\\.)\]}*]) | (?<=\.\.\.)
    | (?<=\\[nrt])                  # after a line break that `repr` has spelt out
    | (?<=\W-[IL])                  # a compiler's search path
)"""
_ROOT = r"""(?:
    file://+ | \w+:///+             # the address of a local file
    | [a-zA-Z]:[\\/]                # a drive
    | \\{2,4}(?=[\w.?$-]+\\)        # UNC, in which `repr` may have doubled each backslash
    | (?<!:)//(?=[\w.-]+/)          # UNC as pathlib can write it, but not the rest of a URL
    | ~[\w.-]*[\\/]                 # a home folder
    | \\{1,2}(?=Users\\)
    | /(?=[\w.$@~+-])(?![\d.]+(?![\w./-]))  # POSIX, but not a division by a number
)"""
_WORD = r"""(?:[^\s'"`<>|]|'(?=\w))"""
_NAME = r"""(?:[^\s'"`<>|/\\:;]|'(?=\w))+"""
_EXTENSION = r"\.[a-zA-Z]\w{0,11}(?::\d+)*"
_PATH_START = re.compile(_START + _ROOT, re.VERBOSE)
_REST_OF_WORD = re.compile(f"{_WORD}*")
_ENDED = re.compile(rf"(?:{_EXTENSION}\W*|[:;])$")
_AFTER_A_SPACE = re.compile(rf"(?: +{_NAME}){{1,6}}[\\/]{_WORD}*|(?<![.,!?)]) +[A-Z]{_WORD}*")
"""What continues a path that has no quotes: a few words that lead to another separator, or a
capitalised word, such as the surname in a home folder."""


def without_paths(text: str) -> str:
    """Replace each absolute path by the name of its file, or by `FOLDER`."""
    pieces, position = [], 0
    while found := _PATH_START.search(text, position):
        end = _end_of_path(text, found.start(), found.end())
        pieces += [text[position : found.start()], _file_name(text[found.start() : end])]
        position = end
    return "".join([*pieces, text[position:]])


def _end_of_path(text: str, start: int, root_end: int) -> int:
    quote = text[start - 1 : start]
    if quote in ("'", '"', "`") and (closing := re.search(rf"{quote}(?!\w)", text[start:])):
        # The quoted text may be a command line, in which the next path is found in its turn.
        other = _PATH_START.search(text, root_end, start + closing.start())
        return (
            other.start() - 1
            if other and text[other.start() - 1] == " "
            else start + closing.start()
        )
    more, end = _REST_OF_WORD.match(text, root_end), root_end
    while more:
        end = more.end()
        ended = _ENDED.search(text, start, end) or _PATH_START.match(text, end + 1)
        more = None if ended else _AFTER_A_SPACE.match(text, end)
    return max(root_end, start + len(text[start:end].rstrip(".,:;!?)]}")))


def _file_name(path: str) -> str:
    *_, parent, name = "", *re.split(r"[\\/]+", path)
    # A home folder such as `jane.doe` looks like a file, and names a person.
    is_file = re.search(f"{_EXTENSION}$", name) and parent.lower() not in ("home", "users")
    return name if is_file else FOLDER
