"""Reading text files as people really save them, for `csv`, `lines` and `jsonl`."""
