"""`laggard doctor`: checks an installation."""
