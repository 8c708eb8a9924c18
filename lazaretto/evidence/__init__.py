"""What is kept of a failure: its stack and its input, with secrets masked."""
