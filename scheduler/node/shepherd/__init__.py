"""The process that starts and watches every task on a node, and outlives the daemon.

It imports the standard library and this package only, so its imports are relative.

    main        detaches, listens for the daemon, and runs the loop
    protocol    the messages in both directions, and the plan
    supervisor  handles requests, reaps children, and records each part in the `journal`
    part        one part's state machine, which uses:
      spawn       to start tasks, under `limits` and in `cgroups`, with `mps` and `pmi` if asked
      output      to copy their output to files
      archive     to keep the files that they leave
      proctrack   to find and signal their processes
      alarms      to keep its deadlines and its time limit
      meter       to add up what it has used
      lease       to freeze them while the daemon is out of touch
      cleanup     to remove their containers and their temporary directory
      switchboard to fork each `console`, which serves a client's `channel`, with `screen`
    health      whether the node can start jobs; `failure` is why one launch failed
    errands     reads and writes users' files for the daemon
    home        the shepherd's directory, and the names under which it is found

`forking`, `hierarchies`, `mounts`, `tcp` and `linux` are the layers next to the kernel.
"""
