"""Lets the same Markdown be read in the repository and on the site, which holds only docs/."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_ROOT = Path(__file__).parent
# The pages outside docs/, with their names on the site.
_ROOT_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "CONTRIBUTING.md", "CHANGELOG.md": "CHANGELOG.md"}
_RELATIVE_LINK = re.compile(r"\[(?P<text>[^\[\]]*)\]\((?P<path>[\w./-]+)(?P<anchor>#[\w-]+)?\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, name in _ROOT_PAGES.items():
        files.append(File.generated(config, name, abs_src_path=str(_ROOT / source)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Points each link at the site's page. A link to any other file of the repository becomes its path."""
    name = page.file.src_uri
    folder = "" if name in _ROOT_PAGES.values() else posixpath.dirname(f"docs/{name}")

    def relink(link: re.Match[str]) -> str:
        text, target = link["text"], posixpath.normpath(posixpath.join(folder, link["path"]))
        if not (_ROOT / target).exists():
            return link[0]  # MkDocs warns of it.
        if target in _ROOT_PAGES or target.startswith("docs/"):
            on_site = _ROOT_PAGES.get(target, target.removeprefix("docs/"))
            return f"[{text}]({posixpath.relpath(on_site, posixpath.dirname(name))}{link['anchor'] or ''})"
        return f"`{target}`" if text.strip("`") == target else f"{text} (`{target}`)"

    return _RELATIVE_LINK.sub(relink, markdown)


def on_page_content(html: str, page: Page, **_: object) -> str:
    """A docstring's types are set as code already, so the backticks around a shape would show."""
    return html.replace("``", "") if page.file.src_uri.startswith("api/") else html
