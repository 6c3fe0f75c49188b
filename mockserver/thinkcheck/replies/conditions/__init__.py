"""Conditions: states of an application that a scenario creates, such as a new day, a full context or an outage."""
