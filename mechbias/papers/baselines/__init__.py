"""The five methods that the attribution paper compares itself with."""
