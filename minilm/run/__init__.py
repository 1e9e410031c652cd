from minilm.run.folder import RunFolder
from minilm.run.metrics import MetricsLog, StepStats
from minilm.run.plan import Plan, make_plan

__all__ = ["MetricsLog", "Plan", "RunFolder", "StepStats", "make_plan"]
