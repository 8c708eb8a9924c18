"""Where the state of limits is kept, and what operators have set for them."""
