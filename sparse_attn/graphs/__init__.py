"""Records, counts and checks the paths through a model, and finds its circuits."""
