"""The wire formats of the endpoint. Each translates requests to a `ChatRequest`, and replies from a `ChatAnswer`."""
