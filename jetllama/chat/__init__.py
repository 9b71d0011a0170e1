"""A conversation goes in and events come out, whatever the protocol."""
