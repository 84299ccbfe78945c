"""Token shards as a data set: finding, checking and reading them."""
