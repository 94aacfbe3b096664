"""Marked blocks in the README.md of a parent folder, which quote a leaderboard."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from dmharness.errors import UserError
from dmharness.reporting import markdown
from dmharness.reporting.document import Block

CLOSING = "<!-- /leaderboard -->"
MARKED = re.compile(
    r"^(?P<opening><!-- leaderboard(?: (?P<part>ranks))?: (?P<folder>[^\n]+?) -->)"
    r"[ \t]*(?P<newline>\r?\n|\Z)"
    rf"(?P<rest>(?:(?!^<!-- leaderboard(?: ranks)?: ).)*?^{CLOSING})?",
    re.MULTILINE | re.DOTALL,
)
Parts = Mapping[str, Sequence[Block]]


def outdated(folder: Path, parts: Parts) -> dict[Path, bytes]:
    """Each README whose excerpt of this leaderboard is stale, and what the file should hold."""
    folder = folder.resolve()
    changed = {}
    for readme in (parent / "README.md" for parent in folder.parents):
        try:
            before = readme.read_bytes()
        except OSError:
            continue
        # surrogateescape hands back every byte outside the block as it was, in any encoding.
        text = _refreshed(readme, before.decode(errors="surrogateescape"), folder, parts)
        if (after := text.encode(errors="surrogateescape")) != before:
            changed[readme] = after
    return changed


def _refreshed(readme: Path, text: str, folder: Path, parts: Parts) -> str:
    def replace(match: re.Match[str]) -> str:
        if (readme.parent / match["folder"]).resolve() != folder:
            return match[0]
        if match["rest"] is None:
            raise UserError(f"{readme}: {match['opening']} has no {CLOSING} line after it.")
        blocks = parts[match["part"] or ""]
        body = markdown.render(blocks, f"{folder.relative_to(readme.parent).as_posix()}/")
        return f"{match['opening']}\n\n{body}\n\n{CLOSING}".replace("\n", match["newline"])

    return MARKED.sub(replace, text)
