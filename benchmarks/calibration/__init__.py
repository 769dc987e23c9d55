"""Coverage, false-positive rates and power of the package's statistics, by simulation with a known truth."""
