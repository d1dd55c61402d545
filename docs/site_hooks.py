"""MkDocs hooks that add the README, the other top-level pages and the examples to the site.

The pages are written to be read in the repository too, so their links to files outside docs/ are rewritten here.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

PROJECT_ROOT = Path(__file__).resolve().parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def add_page(uri: str, markdown: str) -> None:
        files.append(File.generated(config, uri, content=markdown, inclusion=InclusionLevel.NOT_IN_NAV))

    for path in PROJECT_ROOT.glob("*.md"):
        add_page("index.md" if path.name == "README.md" else path.name, path.read_text(encoding="utf-8"))
    index_lines = ["# Example files", "", "These files are in the repository's `examples` directory.", ""]
    for path in sorted((PROJECT_ROOT / "examples").rglob("*.py")):
        name = path.relative_to(PROJECT_ROOT / "examples").as_posix()
        page_name = name.removesuffix(".py") + ".md"
        add_page(f"examples/{page_name}", f"# `{name}`\n\n```python\n{path.read_text(encoding='utf-8')}```\n")
        index_lines.append(f"- [`{name}`]({page_name})")
    add_page("examples/index.md", "\n".join(index_lines))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = re.sub(r"^```python file=(\S+)", r'```python title="\1"', markdown, flags=re.MULTILINE)
    return re.sub(r"(?<=\]\()(?!http)[\w./-]+(?=[#)])", lambda match: convert_link_target(match[0]), markdown)


def convert_link_target(target: str) -> str:
    """Return the site's path for a link from a top-level page or from a page directly under docs/."""
    target = re.sub(r"^(docs/|\.\./(?=examples|[A-Z]+\.md))", "", target)
    if target.startswith("examples") and not target.endswith(".md"):
        return target.removesuffix(".py") + ".md" if target.endswith(".py") else f"{target.rstrip('/')}/index.md"
    return "index.md" if target == "README.md" else target
