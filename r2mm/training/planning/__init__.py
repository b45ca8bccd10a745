"""Settle every ``'auto'`` of a recipe. ``survey`` reads the files; ``plan`` is a pure function of what it found."""

from r2mm.training.planning.facts import Machine, Start, Survey, describe_machine, survey
from r2mm.training.planning.plan import Plan, plan

__all__ = ["Machine", "Plan", "Start", "Survey", "describe_machine", "plan", "survey"]
