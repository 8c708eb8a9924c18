"""Our pages and routes in Flower. The work is done in `quarantine/` and `operations/`."""
