"""C4P paths and placement; RailX rails, cost and availability."""
