"""Why a job waits or is refused, as one sentence and as data. It reads a `QueueView`.

explainer       the way in: what keeps a job from starting now, and what would start
shortage        a request that does not fit, for 4 nodes or 4,000; and who has the rest
rules           limits, caps, fair order, dependencies and retries
words           amounts and lists
"""
