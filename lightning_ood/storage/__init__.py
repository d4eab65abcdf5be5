"""What is written to files: the stored format, its migration, the fingerprint and ONNX."""
