"""Device, precision, ranks, signals and metrics."""
