"""Taking over work that other jobs have done: a redo, a fork and `reuse=`."""
