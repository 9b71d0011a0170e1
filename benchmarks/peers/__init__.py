"""jetllama beside other engines."""
