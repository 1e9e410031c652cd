"""This process's device, its launcher and its place among the ranks. Code for a kind of device belongs here."""
