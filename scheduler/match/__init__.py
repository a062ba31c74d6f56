"""Request + free state -> allocation, or the reason why not.

The model. A node's free resources are a `Stock`: masks of cores, GPUs and slices, and amounts.
A set of nodes is an integer, with bit r for rank r. Counts only filter; the verdict on a node
comes from placing a `Load` on its stock, which depends on nothing else and is memoised.

    site, layout                    the resource graph, compiled
    state, stock, index, measures   what is free, and finding it
    need, ranges, plan, part        a request, compiled
    load, shortfall, placement      one node: what is asked of it, why not, and where
    picks, gpus                     which cores and GPUs are best, and which qualify
    strain                          whether another node might do better
    policy, single, composite       which nodes: their order, one kind of part, or several
    joint                           the requests of a group, which must all fit at once
    search                          bounded backtracking, for requests whose parts compete
    matcher, refusal                the way in, and refusals as data
    calendar, timeline              the same over time, for backfill
    open_ended, thrift              reservations with no known start; and sparing what is free
    allocation, record              the result, and its stored form
    bits                            walking masks
"""
