"""A gateway for slow, scarce GPU workers and the services around them."""
