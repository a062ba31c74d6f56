"""Watches this machine's NVIDIA GPUs while the daemon or an agent runs.

probe (a process)  ->  snapshot  ->  accounting  ->  watch
"""
