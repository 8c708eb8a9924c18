"""Text files as people really save them: lines, JSON Lines and CSV."""
