"""OpenAI's chat and completions APIs."""
