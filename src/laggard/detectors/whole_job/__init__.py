"""What slows a job, or hides it from view, with no rank to blame."""
