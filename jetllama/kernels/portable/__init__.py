"""Plain XLA, for any device. The other backends are tested against it."""
