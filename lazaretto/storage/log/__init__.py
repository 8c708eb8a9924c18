"""One job's log: appending to it, reading it back, and keeping it small."""
