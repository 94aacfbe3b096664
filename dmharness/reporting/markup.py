"""Pages as GitHub-flavoured Markdown, and tables as LaTeX for pdflatex and booktabs."""

import html
import re
import unicodedata
from collections.abc import Sequence
from urllib.parse import quote

from dmharness.reporting import document as doc
from dmharness.text import one_line

LATEX_SYMBOLS = {
    **{character: "\\" + character for character in "#$%&_{}"},
    # After `\\`, LaTeX would read an unbraced `[` or `*` as an option.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "↑": r"$\uparrow$",
    "→": r"$\rightarrow$",
    "↓": r"$\downarrow$",
    "²": r"$^2$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
LATEX_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True)
)


def markdown(blocks: Sequence[doc.Block], base: str = "") -> str:
    """`base` leads from the Markdown file to the leaderboard's folder, and ends in a slash."""
    return "\n\n".join(filter(None, (_block(block, base) for block in blocks)))


def _block(block: doc.Block, base: str) -> str:
    match block:
        case doc.Heading():
            return f"{'#' * block.level} {_line(block.text, base)}"
        case doc.Paragraph():
            return _line(block.text, base)
        case doc.Bullets():
            return "\n".join(f"- {_line(item, base)}" for item in block.items)
        case doc.Table():
            source = doc.Link("LaTeX", f"tables/{doc.file_stem(block.name)}.tex")
            caption = _line((block.caption, " (", source, ")"), base)
            notes = _block(doc.Bullets(block.notes), base)
            return "\n\n".join(filter(None, (caption, _grid(block, base), notes)))
        case doc.Figure():
            stem = f"figures/{doc.file_stem(block.name)}"
            image = _text(doc.Link(block.caption.split(". ")[0], f"{stem}.png"), base)
            source = doc.Link("PDF", f"{stem}.pdf")
            return f"!{image}\n\n{_line((block.caption, ' (', source, ')'), base)}"
        case doc.Folded():
            summary = f"<summary>{html.escape(one_line(block.summary))}</summary>"
            return f"<details>\n{summary}\n\n{markdown(block.blocks, base)}\n\n</details>"


def _grid(table: doc.Table, base: str) -> str:
    # tabulate's padding depends on whether wcwidth is installed, which would make pages stale.
    rows = ([_text(cell, base).strip() for cell in row] for row in (table.header, *table.rows))
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    text = "\n".join([header, "|---" * len(table.header) + "|", *body])
    return text.replace(" ± ", "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}")


def _line(text: doc.Text, base: str) -> str:
    """Escape text that starts a line, where `-` or `1.` would open a list."""
    return re.sub(r"^(\d+(?=[.)](?: |$))|(?=[-+]))", r"\1\\", _text(text, base).strip())


def _text(text: doc.Text, base: str) -> str:
    match text:
        case tuple():
            return "".join(_text(span, base) for span in text)
        case doc.Strong():
            return f"**{_text(text.text, base).strip()}**"
        case doc.Link():
            return f"[{_text(text.text, base)}]({quote(base + text.path)})"
    escaped = re.sub(r"[\\`*_\[\]<>|~&#]", r"\\\g<0>", one_line(text))
    # GitHub looks for mathematics after it has dropped the backslashes.
    return escaped.replace("$", "<span>$</span>")


def latex(table: doc.Table) -> str:
    columns = [_latex_column(*cells) for cells in zip(table.header, *table.rows, strict=True)]
    header, *rows = (" & ".join(row) + r" \\" for row in zip(*columns, strict=True))
    notes = [rf"\par{{\footnotesize\raggedright {_latex_text(note)}\par}}" for note in table.notes]
    lines = [
        "% Needs the booktabs package. With graphicx too, a wide table shrinks to fit.",
        r"\begin{table}",
        r"\providecommand{\resizebox}[3]{#3}",
        r"\centering",
        rf"\caption{{{_latex_text(table.caption)}}}",
        rf"\label{{tab:{doc.file_stem(table.name)}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * len(columns)}}}",
        *(r"\toprule", header, r"\midrule\relax", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\smallskip",
        *notes,
        r"\end{table}",
    ]
    return "\n".join(lines)


def _latex_column(heading: doc.Text, *body: doc.Text) -> list[str]:
    """A column is as wide as its body, between 18 and 45 characters. Longer cells wrap."""
    width = min(max([18, *(len(doc.plain(cell)) for cell in body)]), 45)
    return [
        _latex_text(cell)
        if len(doc.plain(cell)) <= width
        else rf"\parbox[t]{{{width / 2:g}em}}{{\raggedright {_latex_text(cell)}\strut}}"
        for cell in (heading, *body)
    ]


def _latex_text(text: doc.Text) -> str:
    parts = []
    for span in doc.spans(text):
        escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", doc.plain(span))))
        escaped = re.sub("-(?=-)", "-{}", escaped)
        parts.append(rf"\textbf{{{escaped}}}" if isinstance(span, doc.Strong) else escaped)
    return "".join(parts)


def _latex_character(character: str) -> str:
    if character in LATEX_SYMBOLS or character.isascii():
        return LATEX_SYMBOLS.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    letter, accent = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and accent in LATEX_ACCENTS:
        return f"\\{LATEX_ACCENTS[accent]}{{{letter}}}"
    # pdflatex stops at a character that its fonts lack.
    return f"{{{doc.code_point(character)}}}"
