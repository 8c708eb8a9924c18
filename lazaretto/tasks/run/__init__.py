"""One run of a job function, from taking the job to giving it up."""
