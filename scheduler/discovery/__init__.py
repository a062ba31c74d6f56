"""Hardware discovery: hwloc, sysfs, NVML and isolation in, one inventory out."""
