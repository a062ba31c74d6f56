"""Jobs are submitted and canceled while the daemon and the shepherd are killed at random.

task.sh    what every task runs; it writes the trace
workload   the client
victims    the daemon and its shepherd
run        both at once, and the evidence that they leave
checks     what that evidence must show
"""
