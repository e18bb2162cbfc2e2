import io

from PIL import Image
from twisted.trial.unittest import SynchronousTestCase

from hairproxy.images.names import CONTENT_TYPES, OURS, new_name


def boxed(major, *compatible):
    brands = major + bytes(4) + b"".join(compatible)
    return (len(brands) + 8).to_bytes(4) + b"ftyp" + brands + b"\0\0\0\x08free"


def ogg(packet):
    return b"OggS\0\x02" + bytes(20) + b"\x01\x13" + packet


TAG = b"ID3\x04\0\0\0\0\x01\x02" + bytes(130)
MEDIA = [
    (boxed(b"iso5", b"iso6"), "mp4", "video/mp4"),
    (boxed(b"dash"), "mp4", "video/mp4"),
    (boxed(b"M4A ", b"isom", b"mp42"), "m4a", "audio/mp4"),
    (boxed(b"M4V ", b"M4A ", b"isom"), "m4v", "video/x-m4v"),
    (boxed(b"qt  ", b"qt  "), "mov", "video/quicktime"),
    (boxed(b"3gp4", b"isom"), "3gp", "video/3gpp"),
    (boxed(b"avis", b"msf1", b"isom"), "avif", "image/avif"),
    (boxed(b"mif1", b"avif"), "avif", "image/avif"),
    (boxed(b"heix", b"mif1"), "heic", "image/heic"),
    (boxed(b"mif1", b"miaf"), "heif", "image/heif"),
    (b"\x1aE\xdf\xa3\x9f\x42\x82\x40\x04webm", "webm", "video/webm"),
    (b"\x1aE\xdf\xa3\xa3\x42\x82\x88matroska", "mkv", "video/x-matroska"),
    ((b"G@" + bytes(186)) * 3, "ts", "video/mp2t"),
    (ogg(b"OpusHead"), "opus", "audio/ogg"),
    (ogg(b"\x01vorbis"), "ogg", "audio/ogg"),
    (ogg(b"\x80theora"), "ogv", "video/ogg"),
    (b"\xff\xfa\x90\x64", "mp3", "audio/mpeg"),
    (b"\xff\xe3\x18\xc4", "mp3", "audio/mpeg"),
    (TAG, "mp3", "audio/mpeg"),
    (TAG + b"fLaC", "flac", "audio/flac"),
    (b"\xff\xf1\x50\x80", "aac", "audio/aac"),
    (b"RIFF\xff\xff\xff\xffWAVEfmt ", "wav", "audio/wav"),
    (b"RF64\xff\xff\xff\xffWAVEds64", "wav", "audio/wav"),
    (b"RIFF\0\0\0\0WEBPVP8X", "webp", "image/webp"),
    (b"\xff\x0a\xfa\x7f", "jxl", "image/jxl"),
    (b"v/1\x01\x02\0\0\0", "exr", "image/x-exr"),
    (b"#?RADIANCE\n", "hdr", "image/vnd.radiance"),
    (b"8BPS\0\x01", "psd", "image/vnd.adobe.photoshop"),
    (b"glTF\x02\0\0\0", "glb", "model/gltf-binary"),
    (b'{"asset": {"generator": "g", "version": "2.0"}}', "gltf", "model/gltf+json"),
    (b"ply\nformat binary_little_endian 1.0\n", "ply", "model/x-ply"),
    (b"# a mesh\nmtllib a.mtl\no cube\nv -1.0 0.5 2\n", "obj", "model/obj"),
    (b"solid cube\n  facet normal 0 0 1\n", "stl", "model/stl"),
    (b"Kaydara FBX Binary  \0", "fbx", "model/x-fbx"),
    (b"PK\x03\x04" + bytes(26) + b"scene.usdc", "usdz", "model/vnd.usdz+zip"),
]


class Extensions(SynchronousTestCase):
    def test_they_come_from_the_bytes(self):
        samples = {"mp4": b"\0\0\0\x20ftypisom\0\0\x02\0isomiso2avc1mp41"}
        for extension, kind in (("png", "PNG"), ("jpg", "JPEG"), ("webp", "WEBP"), ("gif", "GIF")):
            Image.new("RGB", (4, 4)).save(file := io.BytesIO(), kind)
            samples[extension] = file.getvalue()
        for extension, content in samples.items():
            self.assertEqual(OURS.fullmatch(new_name(content))[0][37:], extension)

    def test_anything_that_a_browser_could_run_is_bin(self):
        for content in (b"<svg xmlns='x'/>", b"<!doctype html>", b"%PDF-1.7", b"x"):
            self.assertEqual(new_name(content)[37:], "bin")

    def test_other_media_get_their_own_type(self):
        for content, extension, content_type in MEDIA:
            found = OURS.fullmatch(new_name(content))[0][37:]
            self.assertEqual((found, CONTENT_TYPES.get(found)), (extension, content_type))

    def test_text_that_starts_like_media_is_bin(self):
        for content in (b"BMW drivers, and other words", b"ID3 tags", b"solid gold", b"GIFT"):
            self.assertEqual(new_name(content)[37:], "bin")

    def test_every_extension_ever_given_keeps_a_type(self):
        given = "dwg xcf jpg jpeg jpx png gif webp tif cr2 bmp jxr psd ico heic dcm avif 3gp mp4"
        given += " m4v mkv mov avi wmv mpg webm flv aac midi mp3 m4a ogg flac wav amr aiff"
        self.assertEqual(set(given.split()) - set(CONTENT_TYPES), set())
