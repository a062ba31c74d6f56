"""The process that starts and watches every task on a node, and outlives the daemon.

It imports the standard library and this package only, so its imports are relative.

    main        detaches, takes its `home` and runs the loop
    link        the daemon's connection, found by its `names`; `protocol` is what travels on it
    health      whether the node can start jobs
    supervisor  obeys the daemon, reaps children and records ends in the `journal`
    part        one part's life, with its `alarms` and `deadlines`, its `outflow`, `usage` and
                `outcome`, its `postscript` and its `aftermath`
    pmi         a part's server for MPI's start-up, with a `pmi_wire` to each task
    strays      finds a part's processes, from their `tags` and what `processes` reads;
                `signalling` ends them
    spawn       starts a part's tasks, with `limits`, `streams`, `descriptors`, `tmpdir` and
                `places`
    starter     runs `spawn` in place, or in a fork: where `mounts` says that it could block, and
                for other `users`
    carrier     copies output to its files, or leaves that to a `relay`, which takes turns on `nfs`
    cgroups     makes each part a `group` in our `hierarchies`, in v2 with a `device_filter`
    memory      their limits on memory, and whom the kernel kills when it runs out
    errands     reads and writes users' files for the daemon
    lease       freezes parts while their node is out of touch with the daemon, as the `warden` does
                if the shepherd hangs; if that dies, the warden kills them
    forking     forks, and their mailboxes; `failure` is why a launch fails; `libc` what `os` lacks
"""
