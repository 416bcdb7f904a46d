"""What broker, worker and client have in common: messages, transport, model descriptions and errors."""
