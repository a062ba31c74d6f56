"""The queue: which waiting jobs start, and when.

backfill        the scheduler, which the core drives
view            all that a reader may see of it
state           the books that those two and preemption share, with the reservations
pending, fairshare   waiting jobs in order, and each user's recent use
page, rows      those jobs as sets, and what each can be found by
parking         which of them need not be tried
preemption      which running jobs must yield
quotas, size    what each user and queue holds
dependencies, groups, backoff   what a job waits for before it joins the pending ones
rules           a shared machine's queues and caps, and a jobspec's place in them
"""
