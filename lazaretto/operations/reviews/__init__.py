"""The questions that jobs ask of people, and the form that answers one."""
