"""Building edits that remove a bias at little cost, from no data set: fitted, and in closed form."""
