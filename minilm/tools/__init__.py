"""Tools that inspect, compare or use runs and models. Training imports none of them."""
