"""The bucket's client with nothing around it. It prints its uploads a second, four at a time.

Run: python obstore_alone.py BUCKET OPTIONS_AS_JSON BYTES SECONDS
"""

import json
import os
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from obstore.store import S3Store

BUCKET, OPTIONS, BYTES, SECONDS = sys.argv[1:]
store, image = S3Store(BUCKET, **json.loads(OPTIONS)), os.urandom(int(BYTES))
began = time.perf_counter()


def upload(_):
    count = 0
    while time.perf_counter() - began < int(SECONDS):
        store.put(f"alone/{uuid.uuid4()}.png", image)
        count += 1
    return count


with ThreadPoolExecutor(4) as threads:
    print(sum(threads.map(upload, range(4))) / (time.perf_counter() - began))
