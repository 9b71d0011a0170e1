"""JetStream's gRPC services, and its orchestrator as an engine behind them."""
