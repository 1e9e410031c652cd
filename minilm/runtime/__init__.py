"""This process: its device, its launcher and its place among the other ranks. Only this package names a device."""
