"""From options and scripts to jobspecs."""
