"""The kinds of stage: maps and steps, loops, reviews, delegations and shards."""
