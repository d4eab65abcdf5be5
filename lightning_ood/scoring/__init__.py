"""From embeddings to single scores, one fused score, its p-value and a flag."""
