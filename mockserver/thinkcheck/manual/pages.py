"""Locate the manual, and parse the subset of Markdown that its tables and recipes use."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

LINK = re.compile(r"\[([^\]]+)\]\(([^)\s]+)\)")

_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)\n```$|(?P<text>(?:^(?!```)[^\n]+\n?)+)", re.M | re.S)
_CELL_SEPARATOR = re.compile(r"(?<!\\)\|")


class Block(NamedTuple):
    kind: Literal["heading", "paragraph", "list", "table", "code"]
    # Code is verbatim, and any other text is Markdown.
    text: str
    language: str = ""


def get_manual_directory() -> Path:
    """Return the copy of docs/ in the wheel or, in an editable install, docs/ itself."""
    package_directory = Path(__file__).parent
    packaged = package_directory / "docs"
    return packaged if packaged.is_dir() else package_directory.parents[2] / "docs"


def read_blocks(page: str) -> list[Block]:
    """Return the blocks of `page`, a path relative to the manual's directory."""
    blocks = []
    for match in _BLOCK.finditer((get_manual_directory() / page).read_text("utf-8")):
        text = (match["text"] or "").strip()
        if not text:
            blocks.append(Block("code", match["code"] or "", match["language"] or ""))
        elif text.startswith("#"):
            blocks.append(Block("heading", text))
        elif text.startswith(("|", "- ", "1. ")):
            blocks.append(Block("table" if text.startswith("|") else "list", text))
        else:
            blocks.append(Block("paragraph", text.replace("\n", " ")))
    return blocks


def iter_rows(table: Block) -> Iterator[dict[str, str]]:
    """Yield the cells of each row of `table`, by column heading."""
    headings, _, *rows = (
        [cell.strip().replace(r"\|", "|") for cell in _CELL_SEPARATOR.split(line)[1:-1]]
        for line in table.text.splitlines()
    )
    return (dict(zip(headings, row, strict=False)) for row in rows)


def create_anchor(title: str) -> str:
    """Return the fragment that GitHub gives a heading."""
    return re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


def remove_links(text: str) -> str:
    return LINK.sub(r"\1", text)
