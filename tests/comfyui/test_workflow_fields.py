import base64
import json
from unittest import mock
from urllib.parse import urlencode

from hairproxy import forms
from hairproxy.comfyui.bundle import read_manifest
from hairproxy.comfyui.endpoint import fill_workflow
from hairproxy.comfyui.jsonform import JsonForm
from hairproxy.streams import Whole, read_all
from tests.comfyui.workflows import GRAPH, INPUTS, MULTIPART, Trickle, WorkflowCase, multipart
from tests.support.comfyui_case import node, png
from tests.support.exchanges import exchange_for
from tests.support.workers import b64

JSON, FORM = b"application/json", b"application/x-www-form-urlencoded"
PHOTO = png(0xFF8800) + b"\xfb\xef\xbe\xff" * 1000
UPLOAD = ("photo", PHOTO, "../me.exe")


def with_photo(members):
    return f'{{"photo": "{b64(PHOTO)}", {members}}}'.encode()


class FieldCase(WorkflowCase):
    def setUp(self):
        super().setUp()
        self.workflow = self.load()

    async def post(self, body, content_type=JSON, **request):
        """Return the bundle's manifest and files."""

        async def following(exchange):
            manifest, files = await read_manifest(exchange.upload)
            return manifest, [await read_all(file, 1 << 30) for file in files]

        self.exchange = exchange_for(headers=[(b"Content-Type", content_type)], **request)
        self.exchange.upload = await self.spool.collect(Whole(body)) if body else None
        try:
            stage = fill_workflow(self.workflow, self.spool, self.threads, following)
            return await stage(self.exchange)
        finally:
            self.exchange.release()

    def value(self, name, body, content_type=JSON):
        node_id, _, key = INPUTS[name].partition(".")
        return self.result(self.post(body, content_type))[0].graph[node_id]["inputs"][key]

    def assertRefused(self, name, words, body, content_type=JSON, **request):
        error = self.error(self.post(body, content_type, **request))
        self.assertEqual((error.cause.status, error.details), (400, {"field": name}), body[-80:])
        self.assertIn(words, error.message)


class Values(FieldCase):
    def test_each_takes_the_type_of_the_one_it_replaces(self):
        for name, text, wanted in (
            ("seed", "18446744073709551615", (1 << 64) - 1),
            ("seed", "9007199254740993.0", (1 << 53) + 1),
            ("seed", "-1e3", -1000),
            ("cfg", "7.5", 7.5),
            ("cfg", "7", 7),
            ("denoise", "1", 1.0),
            ("denoise", "9007199254740993", (1 << 53) + 1),
            ("tiled", "true", True),
            ("tiled", "0", False),
            ("text", "1.10", "1.10"),
        ):
            seen = [
                self.value(name, with_photo(f'"{name}": {text}')),
                self.value(name, with_photo(f'"{name}": "{text}"')),
                self.value(name, multipart(UPLOAD, (name, text.encode())), MULTIPART),
                self.value(name, urlencode({"photo": b64(PHOTO), name: text}).encode(), FORM),
            ]
            self.assertEqual(list(map(repr, seen)), [repr(wanted)] * 4)

    def test_a_ticked_box_is_true(self):
        self.assertIs(self.value("tiled", multipart(UPLOAD, ("tiled", b"on")), MULTIPART), True)

    def test_text_stays_as_it_is(self):
        for text in ('["4", 0]', "", ' 刘海\n"a.png" \\', '"photo": "x"'):
            self.assertEqual(self.value("text", with_photo(f'"text": {json.dumps(text)}')), text)

    def test_a_bad_value_is_refused_by_its_fields_name(self):
        for name, *texts in (
            ("seed", "7.5", '"abc"', '""', "true", "null", "18446744073709551616", '"1_0"', '"٣"'),
            ("cfg", "NaN", '"nan"', "-Infinity", "1e999", '["4", 0]'),
            ("tiled", '"maybe"', "2"),
            ("text", '["4", 0]', '{"__value__": "a"}', "false", "NaN", '"\\ud800"'),
            ("name", '"../a"', '"a/b"', '"a\\\\b"', '"%year%"', '""', '"a.py"'),
        ):
            for text in texts:
                self.assertRefused(name, "takes", with_photo(f'"{name}": {text}'))

    def test_a_saved_file_stays_in_the_operators_folder(self):
        self.assertEqual(self.value("name", with_photo('"name": "my bob"')), "studio/my bob")

    def test_text_for_an_unknown_loader_cannot_name_a_file(self):
        self.workflow = self.load({"a": "1.source"}, {"1": node("LoadAnything", source="")})
        for text in ("/srv/key", "a/../../b", "theirs.png [output]"):
            self.assertRefused("a", "must not name a file", json.dumps({"a": text}).encode())

    def encoded_text(self, text):
        graph = {"6": node("Encode", text="(embedding:hands:1.2), embedding:sd/easy, blur")}
        self.workflow = self.load({"text": "6.text"}, graph)
        return json.dumps({"text": text}).encode()

    def test_text_cannot_name_another_embedding(self):
        for text in ("embedding:own", "a (embedding:own:1.1)", "a\nembedding:hands:1)/../own"):
            self.assertRefused("text", "must not name an embedding", self.encoded_text(text))

    def test_text_may_name_the_saved_embeddings(self):
        text = "embedding:hands, (embedding:sd/easy:0.8) and an embedding"
        self.assertEqual(self.value("text", self.encoded_text(text)), text)

    def test_prose_about_an_embedding_loads_nothing(self):
        for text in ("an embedding: own", "(embedding:1.2)", "embedding:", "re-embedding:own"):
            self.assertEqual(self.value("text", self.encoded_text(text)), text.replace(":", " :"))

    def test_one_field_sets_several_inputs_and_nothing_else(self):
        self.workflow = self.load({"n": ["3.seed", "6.text"]})
        graph = self.result(self.post(b'{"n": 7}'))[0].graph
        wanted = json.dumps(GRAPH).replace('"seed": 5', '"seed": 7').replace("a fringe", "7")
        self.assertEqual(graph, json.loads(wanted))

    def test_a_request_leaves_nothing_for_the_next(self):
        self.workflow = self.load({"seed": "3.seed"})
        self.result(self.post(b'{"seed": 7}'))
        manifest, _ = self.result(self.post(b""))
        self.assertEqual((manifest.graph, manifest.secret), (GRAPH, True))


class Requests(FieldCase):
    def test_an_unknown_field(self):
        self.assertRefused("3.seed", "there are: photo, seed", with_photo('"3.seed": 1'))
        self.assertRefused("x", "is unknown", multipart(UPLOAD, ("x", b"\xff")), MULTIPART)

    def test_a_repeated_field(self):
        self.assertRefused("photo", "more than once", with_photo('"ph\\u006fto": "AAAA"'))
        self.assertRefused("photo", "more than once", multipart(UPLOAD, UPLOAD), MULTIPART)
        self.assertRefused("seed", "more than once", b"seed=1&seed=2", FORM)

    def test_a_field_in_the_url(self):
        self.assertRefused("seed", "belongs in the body", b"{}", target=b"/a?seed=1")

    def test_only_post(self):
        error = self.error(self.post(b"", method=b"GET"))
        self.assertEqual((error.cause.status, error.headers), (405, ((b"Allow", b"POST"),)))

    def test_json_is_known_whatever_it_is_called(self):
        for content_type in (FORM, b"text/plain", b""):
            body = b"\xef\xbb\xbf " + with_photo('"seed": 7')
            self.assertEqual(self.value("seed", body, content_type), 7)

    def test_a_body_that_cannot_be_read(self):
        for body, content_type, words in (
            (b"[]", JSON, "must be one object"),
            (b"[" * 30000, JSON, "must be one object"),
            (b'{"seed": [%b]}' % (b"1," * 20000), JSON, "too long"),
            (b'{"text": [%b]}' % (b'"",' * 600), JSON, "more than 256 fields"),
            (b'{"photo": "AAAA', JSON, "Unterminated string"),
            (b'{"text": "\\u00zz and on"}\\"', JSON, "JSON"),
            (b'{"text": "\xff"}', JSON, "not UTF-8"),
            (b"text=%ff", FORM, "must be UTF-8"),
            (b"text=" + b"a" * (2 << 20), FORM, "send it as multipart"),
            (b'{"foto": "%b"}' % (b"A" * (3 << 20)), JSON, "foto is not one for a file"),
            (multipart(("text", b"a" * (2 << 20))), MULTIPART, "text is over"),
            (PHOTO, b"image/png", "send the fields as multipart"),
        ):
            self.assertIn(words, self.error(self.post(body, content_type)).message)

    def test_a_refusal_gives_back_what_was_decoded(self):
        self.error(self.post(with_photo('"seed": "x"')))
        self.assertEqual(self.spool.total_bytes, 0)

    def test_the_digest_goes_by_what_was_chosen(self):
        def digest(body, content_type=JSON):
            self.result(self.post(body, content_type))
            return self.exchange.digest

        first = digest(multipart(UPLOAD, ("seed", b"7")), MULTIPART)
        again = multipart(("seed", b"7"), ("photo", PHOTO, "b.png"), boundary=b"YY")
        self.assertEqual(digest(again, MULTIPART.replace(b"XX", b"YY")), first)
        self.assertEqual(digest(with_photo('"seed": 7')), first)
        others = (with_photo('"seed": 8'), with_photo('"cfg": 7'))
        self.assertNotIn(first, map(digest, others))
        other_photo = multipart(("photo", png(1), "a"), ("seed", b"7"))
        self.assertNotEqual(digest(other_photo, MULTIPART), first)


class Files(FieldCase):
    def test_every_way_to_send_one(self):
        texts = (
            b64(PHOTO),
            f"data:image/jpeg;base64,{b64(PHOTO)}",
            base64.encodebytes(PHOTO).decode(),
            base64.urlsafe_b64encode(PHOTO).decode().rstrip("="),
        )
        for body, content_type in (
            *((json.dumps({"photo": text}).encode(), JSON) for text in texts),
            (multipart(UPLOAD), MULTIPART),
            (multipart(("photo", PHOTO)), MULTIPART),
            (f"photo={b64(PHOTO)}".encode(), FORM),
        ):
            manifest, files = self.result(self.post(body, content_type))
            (file,) = manifest.files
            self.assertEqual((files, file.extension), ([PHOTO], ".png"))
            self.assertEqual(file.places, [("10", "image")])

    def test_json_is_read_the_same_wherever_it_is_cut(self):
        uri = f"data:image/png;base64,{b64(PHOTO)}".replace("/", "\\/")
        body = f'{{"a" : "{uri}", "text": "\\"\\u00e9\\\\", "b": "AAEC"}}'.encode()
        for size in (1, 2, 3, 7, 2049):
            with mock.patch.object(forms, "CHUNK_BYTES", 1):
                form = JsonForm(Trickle(body, size), {"a", "b"}, self.threads)
                self.assertEqual(self.result(read_all(form, 1 << 20)), PHOTO + b"\0\1\2")
            (_, a), text, (_, b) = form.members()
            self.assertEqual((a.size, b.offset, b.size), (len(PHOTO), len(PHOTO), 3))
            self.assertEqual(text, ("text", '"é\\'))

    def test_a_large_one_is_decoded_in_a_thread(self):
        self.spool.set_limits(1 << 30, 1 << 30)
        photo = PHOTO * 300
        _, files = self.result(self.post(json.dumps({"photo": b64(photo)}).encode()))
        self.assertTrue(files == [photo] and self.threads.calls)

    def test_a_name_on_the_worker_is_no_upload(self):
        for name in ("trial.png", "ComfyUI_00001_.png [output]", "../a", "abcd"):
            self.assertRefused("photo", "takes", json.dumps({"photo": name}).encode())
            self.assertRefused("photo", "takes", multipart(("photo", name.encode())), MULTIPART)
        self.assertRefused("photo", "as an upload", b'{"photo": ["4", 0]}')

    def test_one_that_is_left_out_empty_or_no_picture(self):
        self.assertRefused("photo", "is required", b'{"seed": 1}')
        for content, words in ((b"", "empty"), (b"<svg/>", "not one"), (b"fLaC", "not one")):
            self.assertRefused("photo", words, multipart(("photo", content, "a.png")), MULTIPART)

    def test_other_fields_take_none(self):
        body = multipart(UPLOAD, ("text", b"a", "a.txt"))
        self.assertRefused("text", "takes text, not a file", body, MULTIPART)

    def test_a_file_of_no_known_kind_gets_the_saved_ending(self):
        graph = {"1": node("LoadLatent", latent="a.latent [output]")}
        self.workflow = self.load({"a": "1.latent"}, graph)
        manifest, _ = self.result(self.post(multipart(("a", b"x", "a.py")), MULTIPART))
        self.assertEqual(manifest.files[0].extension, ".latent")
