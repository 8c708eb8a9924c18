"""Integrations with other libraries. Each needs its extra: `langgraph` or `pydantic-ai`."""
