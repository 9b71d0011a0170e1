"""JetStream gRPC, OpenAI HTTP and metrics."""
