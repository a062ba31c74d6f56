"""Listening and connections. Nothing outside this folder touches uvicorn."""
