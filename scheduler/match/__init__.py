"""Matches a request against what is free, and returns an allocation or the reason why not.

A node's `FreeResources` are masks of cores, GPUs and slices, and amounts. A set of nodes is an
integer, with bit r for rank r. Counts only rule nodes out. The verdict on a node comes from
placing a `NodeRequest` on its free resources, which depends on nothing else and is memoised.

    matcher, refusal                   the way in, and refusals as data
    survey, census, column             for refusals: all nodes counted at once
    topology, free, index, state       the compiled graph, and what is free in it
    footprint                          a request as a few amounts, and what a state lacks of them
    request, compiled                  a request, normalised and then compiled
    shortfall, placement, selection    on one node: whether there is enough, and which to take
    policy, chunk, composite, search   across nodes: their order, and the two solvers
    mix                                the GPU jobs that run, and what a node is worth to them
    calendar                           the same over time, for backfill: the way in
    running, node_timeline             what will be free on each node
    reserver, openings, readiness      when and where a waiting job can start
    open_ended                         the same, behind jobs that have no time limit
    reservation_table, unreserved      the reservations so far, and what they leave to others now
    resources, record                  holders and outages; an allocation's stored form
"""
