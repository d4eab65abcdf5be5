"""From a model and data to a fitted scorer. It needs only torch."""
