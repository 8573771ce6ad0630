"""How many calls a server takes: one that takes them all finishes none in time."""
