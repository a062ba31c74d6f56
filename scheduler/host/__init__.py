"""What any Skerry process takes from its host: time, a state directory and a Python."""
