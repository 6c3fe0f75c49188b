"""The sections of docs/cookbook.md."""

from typing import NamedTuple

from thinkcheck.manual.pages import Block, create_anchor, read_blocks, remove_links

COOKBOOK_PAGE = "cookbook.md"


class Recipe(NamedTuple):
    # The section's anchor.
    name: str
    title: str
    # A link is reduced to its text.
    blocks: list[Block]


def read_recipes() -> dict[str, Recipe]:
    """Return every recipe, by name."""
    recipes: list[Recipe] = []
    for block in read_blocks(COOKBOOK_PAGE):
        if block.kind == "heading" and block.text.startswith("## "):
            title = block.text.removeprefix("## ")
            recipes.append(Recipe(create_anchor(title), title, []))
        elif recipes:
            recipes[-1].blocks.append(block if block.kind == "code" else block._replace(text=remove_links(block.text)))
    return {recipe.name: recipe for recipe in recipes}


def find_recipe(reference: str) -> Recipe | None:
    """Return the recipe for `reference`: a name, or a finding's `recipe`, such as `docs/cookbook.md#fork`."""
    return read_recipes().get(reference.rpartition("#")[2])
