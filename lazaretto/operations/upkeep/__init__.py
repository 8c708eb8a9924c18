"""Looking after a whole store and its workers: the doctor, retention, metrics and limits."""
