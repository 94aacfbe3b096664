"""Tables as LaTeX, for pdflatex and booktabs."""

import unicodedata

from dmharness.reporting import document as doc

WRAP_BEYOND = 45
"""Characters; a column with a longer cell is set as a paragraph."""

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
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def render(table: doc.Table) -> str:
    columns = "".join(
        "p{7cm}" if max(len(doc.plain(cell)) for cell in column) > WRAP_BEYOND else "l"
        for column in zip(table.header, *table.rows, strict=True)
    )
    header, *rows = (" & ".join(map(_text, row)) + r" \\" for row in (table.header, *table.rows))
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
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\toprule", header, r"\midrule\relax", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\smallskip",
        *notes,
        r"\end{table}",
    ]
    return "\n".join(lines)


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
    return f"{{[U+{ord(character):04X}]}}"
