"""`laggard serve`: stores results, answers requests and runs the health loop."""
