"""Make the site mirror the repository, so that the same relative links work in both.

MkDocs reads only docs/. But the README is the front page, and pages link to examples and to code.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
_LINK = re.compile(r"\]\(([^):#]+)")
_SUMMARY = re.compile(r"^<!-- (::: [\w.]+)(\(\))? -->\n.*?^<!-- end -->", re.M | re.S)


def on_files(files: Files, *, config: MkDocsConfig) -> Files:
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    linked = [page.parent / link for page in pages for link in _LINK.findall(page.read_text())]
    # A link to no file is left out here, so that MkDocs reports it.
    paths = {os.path.relpath(path, ROOT) for path in (*pages, *linked) if path.is_file()}
    ours = [
        File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in sorted(paths)
    ]
    themes = [file for file in files if file.src_dir != config.docs_dir]
    return Files([*ours, *themes])


def on_page_markdown(markdown: str, **_: object) -> str:
    """Have mkdocstrings show whole docstrings where fill_reference.py has put summaries."""

    def directive(block: re.Match[str]) -> str:
        name, constructor = block.groups()
        return f"{name}\n    options: {{merge_init_into_class: {bool(constructor)}}}"

    return _SUMMARY.sub(directive, markdown)
