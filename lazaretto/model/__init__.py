"""What can happen to a job, the state that this gives, and every rule. No I/O and no clock."""
