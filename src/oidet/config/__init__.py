"""From a command line to checked settings, and from those to objects. All of Hydra is here."""

JOB_CONFIG = "OIDET_JOB_CONFIG"
"""Lightning starts its other ranks by repeating the command line, which under `-m` is the whole
sweep. They find the one job's settings in this variable, and run that."""
LEADER = "OIDET_LEADER"
"""The process id of the rank 0 that has set it."""
