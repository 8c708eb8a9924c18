"""Records, the state that they fold into, and the rules. Pure: no I/O and no clock."""
