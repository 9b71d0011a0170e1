"""jetllama as an engine for JetStream, and the orchestrator of JetStream as a driver."""
