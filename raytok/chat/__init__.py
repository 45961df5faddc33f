"""Messages and OpenAI requests, rendered once and handed to `core` as text and ids."""
