"""The text of `thinkcheck explain`: rows of the manual's tables, and recipes."""

import difflib
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from thinkcheck.findings.causes import CAUSES, NOTES
from thinkcheck.manual.pages import LINK, Block, get_manual_directory, iter_rows, read_blocks, remove_links
from thinkcheck.manual.recipes import COOKBOOK_PAGE, Recipe, read_recipes

_WIDTH = 100
# The pages that define each category, in tables whose first column has the category's name as its heading.
_PAGE_PATTERNS = {
    "verdict": "getting-started.md",
    "kind": "getting-started.md",
    "cause": "causes.md",
    "note": "causes.md",
    "scenario": "scripting.md",
    "rule": "rules/*.md",
}
# These columns describe their row, so their headings are not printed.
_DESCRIPTION_HEADINGS = ("Meaning", "What the mock does")
_BASIS_PAGE = "rules/README.md"


class Topic(NamedTuple):
    category: str
    name: str
    page: str
    # The other cells of its row, by column heading. A recipe has none.
    cells: dict[str, str]


class Manual:
    def __init__(self) -> None:
        self._recipes = read_recipes()
        self.topics = [*_read_topics(), *(Topic("recipe", name, COOKBOOK_PAGE, {}) for name in self._recipes)]
        self._basis_meanings = {row["Basis"]: row["Meaning"] for row in _iter_page_rows(_BASIS_PAGE) if "Basis" in row}

    def find_topics(self, name: str) -> list[Topic]:
        """Return the topics for `name`, in any case or as a finding's `recipe`. Raise ValueError if there is none."""
        key = name.rpartition("#")[2].lower().replace("_", "-")
        if topics := [topic for topic in self.topics if topic.name.lower() == key]:
            return topics
        names = {topic.name.lower(): topic.name for topic in self.topics}
        similar_keys = [other for other in names if key and key in other] or difflib.get_close_matches(key, names)
        suggestion = f"Similar: {', '.join(names[other] for other in similar_keys[:8])}. " if similar_keys else ""
        raise ValueError(f"There is no topic {name!r}. {suggestion}`thinkcheck explain` lists all of them.")

    def format_index(self) -> str:
        names: dict[str, list[str]] = {}
        for topic in self.topics:
            names.setdefault(topic.category, []).append(topic.name)
        names["rule"].sort(key=lambda name: (name[0], int(name[1:])))
        sections = [f"{category.title()}s\n{_wrap_text(', '.join(group))}" for category, group in names.items()]
        return "\n\n".join([*sections, f"The manual: {get_manual_directory()}"])

    def format_topics(self, names: Sequence[str]) -> str:
        """Return the text of each of `names`. A cause includes its rule, and its recipe unless `names` has another."""
        topics = [topic for name in _split_names(names) for topic in self.find_topics(name)]
        has_recipe = any(topic.category == "recipe" for topic in topics)
        related = [self._get_related_topics(topic) for topic in topics]
        topics += [topic for group in related for topic in group if not (has_recipe and topic.category == "recipe")]
        return "\n\n".join(dict.fromkeys(map(self._format_topic, topics)))

    def _get_related_topics(self, topic: Topic) -> list[Topic]:
        if topic.category not in ("cause", "note") or not (cause := (CAUSES | NOTES).get(topic.name)):
            return []
        keys = (("rule", cause.rule), ("recipe", cause.recipe))
        return [other for key in keys for other in self.topics if (other.category, other.name) == key]

    def _format_topic(self, topic: Topic) -> str:
        if topic.category == "recipe":
            return _format_recipe(self._recipes[topic.name])
        lines = [f"{topic.name} ({topic.category})"]
        for heading, cell in topic.cells.items():
            text = remove_links(cell)
            if heading == "Source":
                lines += _format_sources(cell)
            elif heading == "Basis":
                lines.append(_wrap_text(f"Basis: {text}. {self._basis_meanings.get(text, '')}"))
            elif text:
                lines.append(_wrap_text(text if heading in _DESCRIPTION_HEADINGS else f"{heading}: {text}"))
        if topic.category in ("cause", "note") and (recipe_names := self._find_citing_recipes(topic.name)):
            lines.append(_wrap_text(f"Recipes: {', '.join(recipe_names)}"))
        return "\n".join([*lines, f"  Page: {get_manual_directory() / topic.page}"])

    def _find_citing_recipes(self, cause_name: str) -> list[str]:
        recipes = self._recipes.values()
        return [recipe.name for recipe in recipes if any(f"`{cause_name}`" in block.text for block in recipe.blocks)]


def _split_names(arguments: Sequence[str]) -> list[str]:
    """Return the names in text from a report, such as `(rule B20)` or the combination `plain+overloaded@2`."""
    words = re.findall(r"[^\s+,:()`'\"]+", re.sub(r"@\d\b", "", " ".join(arguments)))
    return [word for word in words if word.lower() not in (*_PAGE_PATTERNS, "recipe")] or list(arguments)


def _iter_page_rows(page: str) -> Iterator[dict[str, str]]:
    return (row for block in read_blocks(page) if block.kind == "table" for row in iter_rows(block))


def _read_topics() -> Iterator[Topic]:
    directory = get_manual_directory()
    for category, pattern in _PAGE_PATTERNS.items():
        for page in sorted(path.relative_to(directory).as_posix() for path in directory.glob(pattern)):
            for row in _iter_page_rows(page):
                (heading, names), *cells = row.items()
                if heading.lower() == category:
                    yield from (Topic(category, name, page, dict(cells)) for name in re.findall(r"[\w-]+", names))


def _wrap_text(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )


def _format_sources(cell: str) -> list[str]:
    """Return a line for each link in `cell`, and one for the sources that have no address."""
    links = [f"{text} {target}" if "://" in target else text for text, target in LINK.findall(cell)]
    other_sources = ", ".join(filter(None, map(str.strip, LINK.sub("", cell).split(","))))
    return [f"  Source: {source}" for source in (*links, other_sources) if source]


def _format_recipe(recipe: Recipe) -> str:
    return f"{recipe.name} (recipe): {recipe.title}\n" + "\n\n".join(map(_format_block, recipe.blocks))


def _format_block(block: Block) -> str:
    if block.kind == "paragraph":
        return _wrap_text(block.text)
    return textwrap.indent(block.text, "    " if block.kind == "code" else "  ")
