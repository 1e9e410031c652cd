from minilm.profiler.summary import Profile, Summary
from minilm.profiler.timer import PHASES, Timer
from minilm.profiler.waits import watch_waits

__all__ = ["PHASES", "Profile", "Summary", "Timer", "watch_waits"]
