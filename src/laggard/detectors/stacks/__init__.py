"""Where a rank's training thread is, compared with its peers'."""
