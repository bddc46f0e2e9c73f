"""MkDocs hooks that let the same Markdown be read in the repository and on the site.

In the repository, a page links to files outside docs/, such as the changelog and the examples. Here each such
file becomes a page of the site, and the links are changed to match.
"""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import stainops

ROOT = Path(__file__).parents[1]
LINK_OUT_OF_DOCS = re.compile(r"\]\(\.\./([^)#]+)")


def page_of(path: str) -> str:
    """Return the name of the page that shows the file at this path in the repository."""
    return path if path.endswith(".md") else f"{path}.md"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for each file outside docs/ that the manual links to."""
    texts = [file.content_string for file in files.documentation_pages()]
    for path in sorted({path for text in texts for path in LINK_OUT_OF_DOCS.findall(text)}):
        text = (ROOT / path).read_text("utf-8")
        if path.endswith(".py"):
            text = f"# {path}\n\n````python\n{text}````\n"
        files.append(File.generated(config, page_of(path), content=text))
    return files


class DocstringsForSite(griffe.Extension):
    """Shows a docstring's example as code, and turns the pages that it names into links."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            # griffe looks for doctests only under the heading "Examples".
            text = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
            obj.docstring.value = re.sub(r"docs/([\w-]+)\.md", r"[\1](\1.md)", text)


def api_reference() -> str:
    """Return the directives with which mkdocstrings renders the docstring of every exported name."""
    homes = {name: getattr(stainops, name).__module__ for name in stainops.__all__}
    directives = [f"::: {home}.{name}" for name, home in homes.items()]
    return "\n\n".join([*directives, "::: stainops.errors"])


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Return a page's Markdown as the site needs it."""
    # The tests of the manual skip a block that is marked `notest`, but Python-Markdown cannot parse the mark.
    markdown = re.sub(r"(?m)^(```\w+) notest$", r"\1", markdown)
    markdown = LINK_OUT_OF_DOCS.sub(lambda link: f"]({page_of(link[1])}", markdown)
    markdown = markdown.replace("](docs/", "](")
    return f"{markdown}\n\n{api_reference()}\n" if page.file.src_uri == "api.md" else markdown
