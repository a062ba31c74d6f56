"""Reasons: the matcher's refusals as one sentence and as data, for 4 nodes or 4,000."""
