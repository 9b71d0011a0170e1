"""A conversation at the terminal, with a model in this process or on a server."""
