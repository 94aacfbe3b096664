"""Tables as LaTeX, for pdflatex and booktabs."""

import unicodedata

from dmharness.reporting import document as doc

NARROWEST, WIDEST = 18, 45
"""Between these numbers of characters, a column is as wide as its body. Longer cells wrap."""

SYMBOLS = {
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
    "↓": r"$\downarrow$",
    "²": r"$^2$",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def render(table: doc.Table) -> str:
    columns = [_column(*cells) for cells in zip(table.header, *table.rows, strict=True)]
    header, *rows = (" & ".join(row) + r" \\" for row in zip(*columns, strict=True))
    notes = [rf"\par{{\footnotesize\raggedright {_text(note)}\par}}" for note in table.notes]
    lines = [
        "% Needs the booktabs package. With graphicx too, a wide table shrinks to fit.",
        r"\begin{table}",
        r"\providecommand{\resizebox}[3]{#3}",
        r"\centering",
        rf"\caption{{{_text(table.caption)}}}",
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


def _column(heading: doc.Text, *body: doc.Text) -> list[str]:
    width = min(max([NARROWEST, *(len(doc.plain(cell)) for cell in body)]), WIDEST)
    return [
        _text(cell)
        if len(doc.plain(cell)) <= width
        else rf"\parbox[t]{{{width / 2:g}em}}{{\raggedright {_text(cell)}\strut}}"
        for cell in (heading, *body)
    ]


def _text(text: doc.Text) -> str:
    parts = []
    for span in doc.spans(text):
        escaped = "".join(map(_character, unicodedata.normalize("NFC", doc.plain(span))))
        escaped = escaped.replace("--", "-{}-").replace("--", "-{}-")
        parts.append(rf"\textbf{{{escaped}}}" if isinstance(span, doc.Strong) else escaped)
    return "".join(parts)


def _character(character: str) -> str:
    if character in SYMBOLS or character.isascii():
        return SYMBOLS.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    letter, accent = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and accent in ACCENTS:
        return f"\\{ACCENTS[accent]}{{{letter}}}"
    # pdflatex stops at a character that its fonts lack.
    return f"{{{doc.code_point(character)}}}"
