"""The scheduler. Nothing here is public: see docs/architecture.md for the map."""
