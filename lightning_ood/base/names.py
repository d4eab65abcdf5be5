"""Errors for names that do not exist."""

from collections.abc import Iterable
from difflib import get_close_matches


def unknown_name(what: str, name: str, known: Iterable[str]) -> ValueError:
    """Return an error that lists the near matches, or else what there is."""
    known = list(known)
    near = [other for other in known if other.endswith(f".{name}")][:5] or get_close_matches(name, known, 5, 0.5)
    if near:
        return ValueError(f"There is no {what} {name!r}. Did you mean {', '.join(map(repr, near))}?")
    more = f" and {len(known) - 30} more" if len(known) > 30 else ""
    return ValueError(f"There is no {what} {name!r}. Choose from {', '.join(map(repr, known[:30]))}{more}.")
