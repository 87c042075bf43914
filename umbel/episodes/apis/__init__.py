"""The wire formats of the endpoint. Each is a translation to one internal request, and from one internal answer."""
