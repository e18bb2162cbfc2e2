"""Named files in a folder or a bucket, written and read off the reactor."""
