import os

# The S3 client reads these, and with no key it would ask a cloud's metadata address for one.
for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]
os.environ["AWS_METADATA_ENDPOINT"] = "http://127.0.0.1:1"
