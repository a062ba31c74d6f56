"""The process that starts and watches every task on a node, and outlives the daemon.

It imports the standard library and this package only, so its imports are relative.

    main        detaches, takes the lock and runs the loop
    link        the daemon's connection; `protocol` is what travels on it
    supervisor  obeys the daemon, reaps children and records ends in the `journal`
    part        one part's life; `strays` finds its processes, from what `processes` reads
    spawn       starts a part's tasks, with `limits`, `streams`, `relay` and `tmpdir`
    starter     runs `spawn` in place, or in a fork where `mounts` says that it could block
"""
