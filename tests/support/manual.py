"""Reading the code blocks of the manual's pages. CONTRIBUTING.md states the conventions that they follow."""

import re
import shlex
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests.support.jobs import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    file_name: str | None  # if the reader is told to save the block
    is_run: bool  # false after a "not run" comment

    @property
    def commands(self):
        """The command lines of a shell block, with continued lines joined, and without lines that are comments."""
        lines = self.text.replace("\\\n", " ").splitlines() if self.language == "sh" and not self.file_name else []
        return [line for line in lines if shlex.split(line, comments=True)]


def blocks(page):
    found = []
    introduction = ""  # the paragraph right before a block
    is_run = True
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "inline":
            introduction = token.content
        elif token.type == "html_block" and token.content.startswith("<!-- not run:"):
            is_run = False
        elif token.type == "fence":
            saved = re.search(r"\b[Ss]ave\b.*?\bas\s+`([^`]+)`.*:$", introduction, re.DOTALL)
            found.append(Block(token.info, token.content, saved and saved[1], is_run))
            introduction = ""
            is_run = True
    return found
