"""One wire protocol to a file. `dialect.py` has the interface, and `registry.py` the list."""
