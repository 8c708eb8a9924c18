"""Values and log records as text for people, shared by the terminal, Flower and exports."""
