"""Why a job waits or is refused, as one sentence and as data. It reads a `QueueView`.

explainer       the way in
fit_check       a job that does not start now: what is in its way, and what would start
shortage, holders   a request that does not fit, for 4 nodes or 4,000; and who has the rest
rules           limits, caps, fair order, dependencies and retries
words           amounts and lists
"""
