"""What a template tells the launcher. Each message is a tuple that starts with its kind."""

READY = "ready"  # to fork, with its footprint; it waits for an answer
UNDECIDED = "undecided"  # the script may yet start its own ranks; it waits for an answer
ALONE = "alone"  # the script is starting its own ranks; it waits for an answer
STARTED = "started"  # with the rank and its process id
ENDED = "ended"  # with the rank and its status, which is negative for a signal
