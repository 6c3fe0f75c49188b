"""The recipes of the cookbook, in the form that the page displays."""

import re
from functools import cache
from typing import NamedTuple

from thinkcheck.manual.pages import Block, iter_rows
from thinkcheck.manual.recipes import read_recipes

_LIST_MARKER = re.compile(r"^(?:-|\d+\.) ", re.MULTILINE)


class PageRecipe(NamedTuple):
    title: str
    # The kind of each block, with its text, the items of a list, or the rows of a table, headings first.
    blocks: list[tuple[str, str | list[str] | list[list[str]]]]


@cache
def load_recipes() -> dict[str, PageRecipe]:
    """Return every recipe, by name."""
    return {
        name: PageRecipe(recipe.title, [(block.kind, _convert_block_to_json(block)) for block in recipe.blocks])
        for name, recipe in read_recipes().items()
    }


def _convert_block_to_json(block: Block) -> str | list[str] | list[list[str]]:
    if block.kind == "table":
        rows = list(iter_rows(block))
        return [list(rows[0]), *(list(row.values()) for row in rows)]
    if block.kind == "list":
        return [" ".join(item.split()) for item in _LIST_MARKER.split(block.text)[1:]]
    return block.text.lstrip("# ") if block.kind == "heading" else block.text
