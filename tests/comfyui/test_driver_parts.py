"""The parts of the ComfyUI driver that need no socket."""

import functools
import io
import json
import struct

from PIL import Image
from PIL.PngImagePlugin import PngInfo
from twisted.internet.defer import Deferred
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.comfyui import verdicts
from hairproxy.comfyui.bundle import Manifest
from hairproxy.comfyui.metadata import Copy, copy_without_notes
from hairproxy.comfyui.news import News
from hairproxy.comfyui.staging import with_own_outputs
from hairproxy.comfyui.workerapi import decode_object
from hairproxy.drivers.run import Rejected, RunFailed, Unsuited
from hairproxy.feed import Feed
from hairproxy.streams import Whole
from tests.support.comfyui_case import chain, node, plain, save
from tests.support.comfyui_nodes import encoded, problem

NOTE = b"the workflow"


def box(kind, content):
    return (8 + len(content)).to_bytes(4) + kind + content


class Metadata(SynchronousTestCase):
    def stripped(self, content, extension, piece=3, filename=""):
        source, written = Whole(content), []
        copy = Copy(lambda: source.read(piece), written.append)
        work = Deferred.fromCoroutine(copy_without_notes(copy, extension, filename))
        self.successResultOf(work)
        return b"".join(written)

    def pictures(self):
        first, second = Image.new("RGB", (9, 9), "red"), Image.new("RGB", (9, 9), "blue")
        info, exif, frames = PngInfo(), Image.Exif(), {"save_all": True, "append_images": [second]}
        info.add_text("prompt", NOTE.decode())
        info.add_text("zipped", NOTE.decode(), zip=True)
        info.add_itxt("workflow", NOTE.decode())
        info.add(b"comf", NOTE, after_idat=True)
        exif[0x0110] = NOTE.decode()
        return {
            "png": encoded(first, pnginfo=info, **frames),
            "webp": encoded(first, "WEBP", exif=exif, xmp=NOTE, **frames),
            "jpg": encoded(first, "JPEG", exif=exif, comment=NOTE),
        }

    def test_pictures_lose_their_notes_and_keep_their_frames(self):
        def last_frame(content):
            image = Image.open(io.BytesIO(content))
            image.seek(getattr(image, "n_frames", 1) - 1)
            return image.tobytes()

        for extension, content in self.pictures().items():
            stripped = self.stripped(content, extension)
            self.assertIn(NOTE, content)
            self.assertNotRegex(stripped, NOTE + b"|zipped")
            self.assertEqual(last_frame(stripped), last_frame(content))

    def test_a_file_that_is_cut_anywhere_comes_out_no_longer(self):
        for extension, content in self.pictures().items():
            for size in range(200):
                self.assertLessEqual(len(self.stripped(content[:size], extension, 64)), size)

    def test_notes_of_sound_and_video_become_padding(self):
        blank, start, end = bytes(len(NOTE)), box(b"ftyp", b"isom"), box(b"mdat", b"udta")
        segment, cluster = b"\x18\x53\x80\x67\xff", b"\x1f\x43\xb6\x75\x82ab"
        cases = {
            "mp4": [
                start + box(b"moov", box(b"trak", b"t") + inner) + end
                for inner in (box(b"udta", NOTE), box(b"free", blank))
            ],
            "flac": [
                b"fLaC\0\0\0\1s" + block + b"sound"
                for block in (b"\x84\0\0\x0c" + NOTE, b"\x81\0\0\x0c" + blank)
            ],
            "webm": [
                segment + tags + cluster
                for tags in (b"\x12\x54\xc3\x67\x8c" + NOTE, b"\xec\1" + (8).to_bytes(7) + bytes(8))
            ],
            "mp3": [b"ID3\4\0\0\0\0\0\x0c" + NOTE + b"\xff\xfbsound", b"\xff\xfbsound"],
        }
        for extension, (before, after) in cases.items():
            self.assertEqual(self.stripped(before, extension), after)

    def test_opus_tags_are_emptied_over_all_their_pages_with_true_checksums(self):
        def page(body, continued=False):
            start, rest = b"OggS\0" + bytes([continued]) + bytes(16), bytes([1, len(body)]) + body
            crc = 0
            for byte in start + bytes(4) + rest:
                crc ^= byte << 24
                for _ in range(8):
                    crc = crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)
            return start + crc.to_bytes(4, "little") + rest

        before, after = (
            page(b"OpusHead") + page(b"OpusTags" + note) + page(note, True) + page(b"sound")
            for note in (NOTE, bytes(len(NOTE)))
        )
        self.assertEqual(self.stripped(before, "opus"), after)

    def test_a_model_keeps_its_size(self):
        text = json.dumps({"asset": {"version": "2.0", "metadata": {"prompt": "p"}}}).encode()
        head = b"glTF" + struct.pack("<III", 2, 0, len(text)) + b"JSON"
        expected = head + b'{"asset":{"version":"2.0"}}'.ljust(len(text)) + b"mesh"
        self.assertEqual(self.stripped(head + text + b"mesh", "glb"), expected)

    def test_a_latent_keeps_its_tensors_in_place(self):
        text = json.dumps({"__metadata__": {"prompt": "p"}, "t": {"shape": [1]}}).encode()
        head = len(text).to_bytes(8, "little")
        expected = head + b'{"t":{"shape":[1]}}'.ljust(len(text)) + b"data"
        self.assertEqual(self.stripped(head + text + b"data", "bin", 3, "a.latent"), expected)

    def test_an_svg_loses_each_note_whatever_a_client_wrote_in_it(self):
        graph = {"1": node("Draw", text="\n}\n]]></metadata>"), "2": node("Secret")}
        note = f"<metadata>\n <![CDATA[\n {json.dumps(graph, indent=2)}\n ]]>\n </metadata>"
        for newline in ("\n", "\r\n"):
            content = f"<svg>{note}<svg>{note}</svg></svg>".replace("\n", newline).encode()
            self.assertEqual(self.stripped(content, "bin", 3, "a.svg"), b"<svg><svg></svg></svg>")

    def test_another_format_is_refused_if_the_workflow_shows_in_it(self):
        for piece in (3, 1000):
            source = Whole(b"GIF89a" + json.dumps({"1": plain()}).encode())
            copy = Copy(functools.partial(source.read, piece), len)
            self.failureResultOf(Deferred.fromCoroutine(copy_without_notes(copy, "gif")), Rejected)


class Verdicts(SynchronousTestCase):
    graph = {"3": node("Painter", style="in the house style", text="out of memory", model="a.ckpt")}

    def manifest(self, secret):
        return Manifest(self.graph, secret=secret, field_names={"3.text": "words"})

    def failure(self, text, kind="ValueError", secret=False):
        data = {"node_id": "3", "node_type": "Painter", "prompt_id": "ours", "traceback": ["at"]}
        data |= {"exception_message": text, "exception_type": kind, "current_inputs": {"a": [1]}}
        status = {"status_str": "error", "messages": [["execution_error", data]]}
        return verdicts.failure({"status": status}, self.manifest(secret))

    def refusal(self, name, value, secret=False):
        about = {"input_name": name, "received_value": value, "input_config": [["theirs.png"]]}
        details = f"{name}: '{value}' not in ['theirs.png']"
        errors = [problem("value_not_in_list", "Value not in list", details, **about)]
        answer = {"error": problem("failed", "Failed", details)}
        answer["node_errors"] = {"3": {"errors": errors, "class_type": "Painter"}}
        return verdicts.refusal(answer, self.manifest(secret))

    def test_a_failure_keeps_its_reason_without_paths_inputs_or_traceback(self):
        error = self.failure("no 1/2 in '/srv/my files/a.png', C:\\in\\a.png or /srv/b.png\n")
        self.assertEqual(error.message, "no 1/2 in '<path>', <path> or <path>")
        keys = {"node_id", "node_type", "exception_message", "exception_type"}
        self.assertEqual(set(error.details), keys)

    def test_a_secret_graph_is_not_quoted_but_the_clients_own_value_is(self):
        error = self.failure("Painter: 'in the house style', 'out of memory'", secret=True)
        self.assertEqual(error.message, "<hidden>: '<hidden>', 'out of memory'")
        self.assertNotIn("Painter", json.dumps(error.details))

    def test_a_broken_gpu_is_the_workers_fault_unless_the_client_only_named_one(self):
        self.assertIsInstance(self.failure("", "torch.OutOfMemoryError"), RunFailed)
        self.assertIsInstance(self.failure("CUDA error: launch failure", "RuntimeError"), RunFailed)
        self.assertIsInstance(self.failure("cannot draw 'out of memory'"), Rejected)

    def test_only_a_missing_file_is_worth_asking_another_worker(self):
        self.assertIs(type(self.refusal("model", "a.ckpt")), Unsuited)
        self.assertIs(type(self.refusal("sampler_name", "eulr")), Rejected)

    def test_later_versions_name_a_missing_node_by_type(self):
        answer = {"error": problem("missing_node_type", "Node 'Painter' not found.")}
        self.assertIs(type(verdicts.refusal(answer, self.manifest(False))), Unsuited)

    def test_a_refusal_lists_no_files_of_the_worker(self):
        details = json.dumps(self.refusal("model", "a.ckpt").details)
        self.assertIn("a.ckpt", details)
        self.assertNotIn("theirs", details)

    def test_a_refusal_of_a_secret_graph_shows_only_fields(self):
        self.assertNotRegex(json.dumps(self.refusal("model", "a.ckpt", True).details), "ckpt|Paint")
        self.assertEqual(list(self.refusal("text", "x", True).details["node_errors"]), ["words"])


class Telling(SynchronousTestCase):
    def setUp(self):
        self.fractions, self.previews, self.published = [], [], []
        graph = {"1": node("Loader"), "2": node("KSampler", steps=9), "3": node("SaveImage")}
        (feed := Feed()).listen("topic", self.published.append)
        self.news = News(Manifest(graph, topic="topic", shown_id='a"b'), "ours", self, feed)

    def progress(self, fraction):
        self.fractions.append(fraction)

    def preview(self, *picture):
        self.previews.append(picture)

    def hear(self, kind, **data):
        data["prompt_id"] = "ours"
        self.news.heard(kind, data, json.dumps({"type": kind, "data": data}))

    def test_progress_is_over_the_whole_prompt_and_never_goes_back(self):
        self.hear("execution_cached", nodes=["1"])
        for step in (3, 1, 9):
            self.hear("progress_state", nodes={"2": {"value": step, "max": 9}})
        self.assertEqual(self.fractions, [0.3, 0.9])

    def test_live_messages_are_published_under_the_shown_id_and_the_end_is_not(self):
        for kind in ("execution_start", "execution_error", "execution_interrupted"):
            self.hear(kind)
        self.news.heard_binary(b"\0\0\0\1\0\0\0\2png")
        text, binary = self.published
        self.assertEqual((text[:1], json.loads(text[1:])["data"]), (b"t", {"prompt_id": 'a"b'}))
        self.assertEqual(binary, b"b\0\0\0\1\0\0\0\2png")
        self.assertEqual(self.previews, [(b"image/png", b"png")])


class Graphs(SynchronousTestCase):
    def test_each_submission_saves_under_a_new_name_inside_the_output_folder(self):
        graph = chain(plain(), save("/../a/b"))
        first, second = (with_own_outputs(graph, "id")["2"]["inputs"] for _ in range(2))
        self.assertRegex(first["filename_prefix"], r"\A_/a/b_[0-9a-f]{32}\Z")
        self.assertNotEqual(first, second)

    def test_what_python_writes_beyond_json_is_read(self):
        self.assertEqual(decode_object(rb'{"a": [NaN, "\ud800"]}'), {"a": [None, "?"]})
