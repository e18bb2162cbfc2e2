from twisted.trial.unittest import SynchronousTestCase

from hairproxy.comfyui.fileinputs import Role, role_of, split_annotation


class Roles(SynchronousTestCase):
    def test_by_node_name_and_value(self):
        for *about, role in (
            ("LoadImage", "image", "", Role.IMAGE),
            ("VHS_LoadVideo", "video", "clip", Role.VIDEO),
            ("VHS_LoadVideoPath", "video", "clip.mp4", Role.PATH),
            ("VHS_LoadImages", "directory", "frames", Role.PATH),
            ("Load Face", "image", "", Role.IMAGE),
            ("Custom", "source", "Me.JPG", Role.IMAGE),
            ("Custom", "source", "voice.wav [input]", Role.AUDIO),
            ("Custom", "source", "anything [output]", Role.FILE),
            ("Custom", "source", "/srv/a.png", Role.PATH),
            ("Custom", "source", "C:\\faces", Role.PATH),
            ("Custom", "output_path", "", Role.PATH),
            ("Custom", "model", "flux/dev.gguf", Role.MODEL),
            ("VAELoader", "vae_name", "taesd", Role.MODEL),
            ("SaveImage", "filename_prefix", ["1", 0], Role.PREFIX),
            ("CLIPTextEncode", "text", "in the style of cat.png", None),
            ("KSampler", "sampler_name", "euler", None),
            ("VHS_VideoCombine", "format", "video/h264-mp4", None),
            ("LoadImageBase64", "image", "iVBORw0KGgo=", None),
            ("LoadAndScale", "image", ["1", 0], None),
        ):
            self.assertEqual(role_of(*about), role, about)

    def test_object_info_knows_what_nothing_else_shows(self):
        types = {"Custom": {"input": {"optional": {"source": ["COMBO", {"video_upload": True}]}}}}
        self.assertEqual(role_of("Custom", "source", "", types), Role.VIDEO)

    def test_an_annotation_takes_any_character_before_it(self):
        self.assertEqual(split_annotation("a.png_[temp]"), ("a.png", "temp"))
