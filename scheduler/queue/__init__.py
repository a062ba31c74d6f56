"""The queue: which waiting job goes next."""
