"""The routes. Each parses its request, makes one call to a service, and replies."""
