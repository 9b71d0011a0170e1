"""vLLM's flags and keywords, so that its command lines and programs work here."""
