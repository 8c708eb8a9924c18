"""What a job's author touches: `Job`, the unit loop, outputs, sources and dispatch."""
