"""Saying on the console what was chosen, and what the calibration rows can promise."""

import sys
from collections.abc import Sequence
from typing import Any

from ..capture.plan import Plan
from ..scoring.conformal import realised_rate, rows_needed
from ..storage.stored import StoredScorer


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot break a line or steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def show(lines: Sequence[str]) -> None:
    """Print, escaping what the console's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else printable(str(value))

    cells = [list(map(cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def plan_text(plan: Plan) -> str:
    rows: list[list[Any]] = [["layer", "shape", "pooling", "width"]]
    for tap in plan.taps:
        shape = ["B" if axis == tap.batch_axis else str(size) for axis, size in enumerate(tap.shape)]
        rows.append([tap.name, f"({', '.join(shape)})", tap.pooling, tap.width])
    found = f"classes: {plan.labels or 'none'}; padding mask: {plan.mask or 'none'}; run by {plan.step}"
    return f"OOD monitor\n{aligned(rows)}\n  {printable(found)}"


def rows_text(stored: StoredScorer) -> str:
    scorer, lines = stored.scorer, list(stored.notes)
    if scorer.rows is None:
        lines.append(f"calibration: none, so there are raw scores but no flags. {scorer.objection or ''}".rstrip())
    elif scorer.groups is None:
        lines.append(f"calibration: {_promise(len(scorer.rows.fused), scorer.rate)}")
    else:
        sizes = sorted(scorer.groups.sizes().items(), key=lambda pair: pair[1])
        for name, rows in sizes if len(sizes) <= 12 else [*sizes[:6], *sizes[-2:]]:
            few = f"{rows} rows, too few for its own threshold: at most {1 / (rows + 1):.0%} false alarms on average"
            lines.append(f"group {name}: {few if rows < rows_needed(scorer.rate) else _promise(rows, scorer.rate)}")
        lines.append(f"calibration: {len(scorer.rows.fused)} rows in {len(sizes)} groups")
    if scorer.rows is not None and scorer.detectors.centres:
        lines.append(f"mix of scores: {scorer.rows.fusion.learned_from or 'the fixed one'}")
    if stored.conditions.harmful_precisions:
        lines.append(f"should you ever serve in {' or '.join(stored.conditions.harmful_precisions)}, fit in that too")
    return "\n".join(["OOD scorer", *(f"  {printable(line)}" for line in lines)])


def _promise(rows: int, rate: float) -> str:
    if rows < rows_needed(rate):
        return f"{rows} rows, too few to ever flag at {100 * rate:g}%: that takes {rows_needed(rate)}"
    low, high = (realised_rate(rows, rate, quantile) for quantile in (0.05, 0.95))
    return f"{rows} rows; a false-alarm rate of {100 * rate:g}% means {low:.1%} to {high:.1%} (90% interval)"
