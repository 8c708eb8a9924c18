"""Only keeps a stored name working. The sources are in `lazaretto.sources`."""
