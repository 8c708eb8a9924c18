"""What makes two failures the same bug."""

import hashlib
import json

from lazaretto.model.events import Cause, Evidence, Place


def fingerprint(task: str, place: Place, cause: Cause, evidence: Evidence) -> str:
    """Leaves out messages and line numbers: they hold ids, and change with every edit."""
    kind = evidence.error or evidence.signal
    parts = [task, place.part, place.stage, cause, kind, evidence.frames[:3]]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]
