"""Training with Adam."""
