"""What is done with a run or beside one. Training imports none of it."""
