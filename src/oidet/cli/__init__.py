"""The commands, each in a file of its name. They read arguments, and hand the work on."""
