"""From single scores to one fused score, its p-value and a flag."""
