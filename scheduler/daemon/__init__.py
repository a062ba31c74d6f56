"""The core at work, with a clock, a store and nodes. `instance` assembles it round `daemon`."""
