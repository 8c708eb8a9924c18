"""An operator's work outside the quarantine: jobs, reviews, audits, costs and upkeep."""
