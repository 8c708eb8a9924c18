"""How a worker's processes tell each other things, in ways that outlast a kill."""
