"""Tells a client's server that its job has ended, by the Standard Webhooks specification."""
