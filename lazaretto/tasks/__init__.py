"""What a job's author touches: `Job`, its options, its outputs and `current_unit()`."""
