"""From a config to a running engine: checking requests, and the loop that serves them."""
