"""The pages. Their buttons call the JSON routes."""
