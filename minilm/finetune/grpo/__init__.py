"""GRPO (Shao et al., 2024): sample several answers to each prompt, and step towards those above their group's mean.

Each batch of samples gets one update, so the paper's ratio is 1 and its clip does nothing. What is left is REINFORCE
with the group's mean reward as the baseline, which needs no reference model. Begin reading at `task.py`.
"""
