"""From a model and a batch to one embedding per sample and layer."""
