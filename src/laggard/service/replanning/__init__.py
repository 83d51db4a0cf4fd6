"""Re-plans traffic when findings point at the fabric."""

from laggard.service.replanning.loop import Replanner

__all__ = ["Replanner"]
