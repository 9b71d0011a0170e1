"""The server: JetStream's gRPC, OpenAI's and Anthropic's HTTP, metrics and the playground."""
