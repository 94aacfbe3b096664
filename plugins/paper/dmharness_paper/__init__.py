"""A page that sets the results beside the paper's tables and tests its claims."""

from dmharness import hookimpl
from dmharness.reporting.sections import PageMaker

from .page import paper_page


@hookimpl
def dmharness_pages() -> list[PageMaker]:
    return [paper_page]
