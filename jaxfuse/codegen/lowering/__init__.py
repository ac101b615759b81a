"""From a plan and its schedule to the statements of one thread, in the order of the program."""
