"""Sphinx's settings for the manual. Build it with `uv run sphinx-build -W docs site`, and open site/index.html."""

import re
from importlib import metadata
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.domains import ObjType
from sphinx.environment import BuildEnvironment

from nemo_rl.compat.hidden_imports import hide_unneeded

hide_unneeded()  # autodoc imports transformers, which would load optional packages that take seconds and print warnings

project = "nemo_rl"
release = metadata.version("nemo-rl")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]

myst_heading_anchors = 6  # so that links take the anchors that GitHub gives to headings

# Docstrings are in Google's style, with code in single backticks.
default_role = "literal"
napoleon_numpy_docstring = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "nemo_rl"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_search_scorer = str(Path(__file__).with_name("search_scorer.js"))
html_copy_source = False
html_show_copyright = False

ROOT_LINKS = {
    "docs/": "",
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}


def read_every_page(app: Sphinx, env: BuildEnvironment, *changes: set[str]) -> set[str]:
    """Make every build a full one. Sphinx would skip an unchanged page, and so pass a link that is still broken."""
    return env.found_docs


def include_root_page(app: Sphinx, docname: str, source: list[str]) -> None:
    """Replace the stubs changelog.md and contributing.md with the files of the repository's root.

    Their links are written for GitHub, and so start at the root. On the site, links start at docs/.
    """
    if docname in ("changelog", "contributing"):
        text = (app.srcdir.parent / f"{docname.upper()}.md").read_text()
        for target, page in ROOT_LINKS.items():
            text = text.replace(f"]({target}", f"]({page}")
        source[0] = text


def add_section_toctree(app: Sphinx, docname: str, source: list[str]) -> None:
    """Put the pages that a section's index.md lists into the sidebar, in the order of the list.

    The index thus stays plain Markdown that reads well on GitHub, and names each page once.
    """
    if Path(docname).name != "index" or "{toctree}" in source[0]:
        return
    pages = re.findall(r"^(?:-|\d+\.) \[[^\]]+\]\(([\w-]+)\.md\)", source[0], flags=re.MULTILINE)
    source[0] += "\n".join(["", "```{toctree}", ":hidden:", "", *dict.fromkeys(pages), "```", ""])


def index_config_keys(app: Sphinx, doctree: nodes.document) -> None:
    """Give each row of the config reference an anchor and an entry in the search index, so a search finds the row."""
    if app.env.docname != "reference/config":
        return
    domain = app.env.domains.standard_domain
    domain.add_object_type("key", ObjType("config key", "ref", searchprio=2))  # which ranks below a page's title
    for table in doctree.findall(nodes.table):
        for key in list(table.findall(nodes.strong)):  # only the keys are bold
            name = key.astext()
            key["ids"].append(name)
            domain.note_object("key", name, name, location=key)
            table["classes"] = ["config-keys"]
            # Let a long key wrap after its dots.
            first, *parts = re.split(r"(?<=\.)", name)
            code = nodes.literal(name, first)
            for part in parts:
                code += [nodes.raw("", "<wbr>", format="html"), nodes.Text(part)]
            key[:] = [code]


def keep_colons(app: Sphinx, kind: str, name: str, value: object, options: object, lines: list[str]) -> None:
    """Give an attribute's docstring an empty type. napoleon would take all before the first line's colon for one."""
    if kind in ("attribute", "data", "property") and lines and lines[0]:
        lines[0] = f": {lines[0]}"


def setup(app: Sphinx) -> None:
    app.connect("env-get-outdated", read_every_page)
    app.connect("source-read", include_root_page)
    app.connect("source-read", add_section_toctree)
    app.connect("doctree-read", index_config_keys)
    app.connect("autodoc-process-docstring", keep_colons, priority=400)  # before napoleon
