"""An adapter for each agent other than Claude Code. They translate; every verdict is made in overloop.py.

Only an agent's own hook entry imports its adapter, on each event, so these modules keep to overloop.py's rule: whatever
an ordinary call does not need is imported where it is used.
"""
