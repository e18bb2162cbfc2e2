"""A small S3 with no bulk delete, which can be told to refuse a method."""

from urllib.parse import parse_qs, urlsplit

from tests.support.workers import Worker

KEYS = {"access_key": "own-access", "secret_key": "own-s3-secret"}
STORED = [("ETag", '"1"'), ("Last-Modified", "Wed, 01 Jan 2020 00:00:00 GMT")]


class StandIn(Worker):
    def __init__(self):
        super().__init__(self._answer)
        self.objects, self._parts = {}, {}
        # For each method to refuse, a status and S3's code.
        self.refusals = {}
        self.on_put = lambda: None
        self.settings = {"endpoint": self.url, "bucket": "pictures", **KEYS}

    def _answer(self, call):
        url = urlsplit(call.target)
        query = parse_qs(url.query, keep_blank_values=True)
        if call.method in self.refusals:
            self._refuse(call, *self.refusals[call.method])
        elif "delete" in query:
            self._refuse(call, 501, "NotImplemented")
        elif "uploads" in query:
            self._parts[url.path] = []
            call.reply(b"<Result><UploadId>1</UploadId></Result>")
        elif call.method == "POST":
            self.objects[url.path] = b"".join(self._parts.pop(url.path))
            call.reply(b"<Result><ETag>1</ETag></Result>")
        elif call.method == "PUT":
            self.on_put()
            if "partNumber" in query:
                self._parts[url.path].append(call.body)
            else:
                self.objects[url.path] = call.body
            call.reply(b"", headers=STORED)
        elif call.method == "DELETE":
            (self._parts if "uploadId" in query else self.objects).pop(url.path, None)
            call.reply(b"", 204)
        elif "list-type" in query:
            call.reply(b"<ListBucketResult></ListBucketResult>")
        elif url.path not in self.objects:
            self._refuse(call, 404, "NoSuchKey")
        else:
            self._send(call, self.objects[url.path])

    def _send(self, call, whole):
        if "range" not in call.headers:
            return call.reply(whole, headers=STORED)
        first, last = map(int, call.headers["range"].removeprefix("bytes=").split("-"))
        extent = ("Content-Range", f"bytes {first}-{last}/{len(whole)}")
        call.reply(whole[first : last + 1], 206, [*STORED, extent])

    def _refuse(self, call, status, code):
        """As S3 does for a wrong signature, the answer repeats the request and its credentials."""
        echo = f"{call.target} {' '.join(call.headers.values())}"
        details = f"<Code>{code}</Code><Message>{echo}</Message>"
        call.reply(f'<?xml version="1.0"?>\n<Error>{details}</Error>'.encode(), status)
