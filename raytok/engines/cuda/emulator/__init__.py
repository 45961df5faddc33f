"""Runs the same `.cu` files on the CPU, and refuses what a real device would refuse."""

from raytok.engines.cuda.emulator.device import EmulatedDevice

__all__ = ["EmulatedDevice"]
