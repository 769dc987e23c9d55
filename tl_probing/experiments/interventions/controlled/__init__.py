"""What every sweep with controls shares: its runs, their comparison, and the selection of the best one."""
