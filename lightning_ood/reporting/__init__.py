"""From scores to metrics, tables and figures, and from those to the loggers and the console."""
