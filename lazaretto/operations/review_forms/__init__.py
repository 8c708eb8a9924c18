"""A review's answer as a form: its fields, and the value that a person's entries stand for."""
