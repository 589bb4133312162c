"""The agent's decisions, as state machines with no I/O, no threads and no clock of their own.

A method is an event. What has to be done about it is added to a list of effects, which the agent's
loop carries out. The end of a slow effect, a job, comes back as another event.
"""
