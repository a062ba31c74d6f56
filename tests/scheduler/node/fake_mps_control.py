"""A stand-in for nvidia-cuda-mps-control: with -f a daemon and its server, else a client.

It fails to start while a file named "broken" lies beside it, and its server with "serverless".
"""

import os
import signal
import socket
import sys
from pathlib import Path

address = f"{os.environ['CUDA_MPS_PIPE_DIRECTORY']}/control"
with socket.socket(socket.AF_UNIX) as endpoint:
    if sys.argv[1:] != ["-f"]:
        endpoint.connect(address)
        answer = endpoint.recv(64).decode()
        if "server" in input():
            answer = "" if Path(sys.argv[0]).with_name("serverless").exists() else "ACTIVE"
        print(answer)
        sys.exit()
    if Path(sys.argv[0]).with_name("broken").exists():
        sys.exit("no GPU answers")
    if os.fork() == 0:
        endpoint.close()
        signal.pause()
    Path(address).unlink(missing_ok=True)
    endpoint.bind(address)
    endpoint.listen()
    while True:
        with endpoint.accept()[0] as client:
            client.send(b"100.0", socket.MSG_NOSIGNAL)
