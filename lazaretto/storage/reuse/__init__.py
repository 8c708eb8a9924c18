"""The outputs that jobs share under a `reuse=` name."""
