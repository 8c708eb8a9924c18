"""One run of a job function, from claiming the job to giving it up."""
