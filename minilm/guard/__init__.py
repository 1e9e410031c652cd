from minilm.guard.incidents import Incident, record_incident
from minilm.guard.judge import Guard, Verdict

__all__ = ["Guard", "Incident", "Verdict", "record_incident"]
