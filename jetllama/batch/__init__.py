"""`jetllama batch`: a file of requests in, and a file of replies out, in OpenAI's Batch format."""
