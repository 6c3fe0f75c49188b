"""Forward requests to an upstream and save the exchanges."""
