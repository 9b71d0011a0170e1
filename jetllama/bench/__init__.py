"""The load generator, its datasets and its reports."""
