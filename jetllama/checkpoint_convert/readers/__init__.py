"""A reader for each format of checkpoint."""
