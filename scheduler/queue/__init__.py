"""The queue: which waiting jobs start, and when.

backfill        the scheduler, which the core drives
view            all that a reader may see of it
state           the books that those two and preemption share, with the reservations
pending         waiting jobs in order
preemption      which running jobs must yield
quotas, fairshare, size     what each user and queue holds, and has held
dependencies, groups, backoff   what a job waits for before it joins the pending ones
rules           a shared machine's queues and caps, and a jobspec's place in them
"""
