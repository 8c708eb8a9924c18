"""Running a job as the redo of another: what is copied, what runs, and under which keys."""
