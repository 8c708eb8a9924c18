"""Moving jobs that nobody is moving. It runs in every monitor process, or alone."""
