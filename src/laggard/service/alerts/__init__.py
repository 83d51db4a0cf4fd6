"""Tells people of incidents, through Apprise."""
