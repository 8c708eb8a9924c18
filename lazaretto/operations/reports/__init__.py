"""What operators are told of one job: its state, its speed, its log, its audit and its cost."""
