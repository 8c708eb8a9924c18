"""JSON under `/api/lazaretto/`, shaped as the command line's `--json`."""
