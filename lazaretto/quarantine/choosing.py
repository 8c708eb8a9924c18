from lazaretto.quarantine.selection import Selection as Choice

__all__ = ["Choice"]
