"""The public Python client. `skerry.api` exports it; nothing here is imported by name."""
