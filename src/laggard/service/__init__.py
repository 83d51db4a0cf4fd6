"""The long-running processes: server, worker and agent."""
