"""The shepherd: the one process on a node that starts every task."""
