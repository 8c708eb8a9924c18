"""One source to a file. `lazaretto.sources` has their public names."""
