"""An immutable linked list, for values that every longer history shares with the histories before it."""

from collections.abc import Iterator

type LinkedList[T] = tuple[LinkedList[T], T] | None


def iter_reversed[T](node: LinkedList[T]) -> Iterator[T]:
    """Yield the values of `node`, last appended first."""
    while node is not None:
        node, value = node
        yield value


def to_list[T](node: LinkedList[T]) -> list[T]:
    """Return the values of `node` in the order in which they were appended."""
    values = []
    while node is not None:
        node, value = node
        values.append(value)
    values.reverse()
    return values
