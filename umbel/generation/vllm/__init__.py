"""The vLLM backends, colocated and as servers. vLLM itself is imported only when it is used."""
