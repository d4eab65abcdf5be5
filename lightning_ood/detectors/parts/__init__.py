"""The pieces that detectors are composed of."""
