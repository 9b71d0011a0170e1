"""A server's two processes, the engine and the frontend, and the messages between them."""
