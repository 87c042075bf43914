"""vLLM, in this process or as servers. Nothing here imports it until it is used."""
