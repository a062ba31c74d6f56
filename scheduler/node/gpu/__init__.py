"""Watches this machine's NVIDIA GPUs while the daemon or an agent runs.

probe (a process)  ->  lookout  ->  health, tenants, meter  ->  gpu_watch  ->  events for the core
"""
