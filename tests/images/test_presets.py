"""The shapes of each server's replies, beyond its plainest one."""

from twisted.trial.unittest import SynchronousTestCase

from tests.images.reference import received, rewrite, rewrite_events, sent

URI = "data:image/png;base64,IMG"


class Shapes(SynchronousTestCase):
    def check(self, rules, template, before="IMG", after="URL"):
        """As a strict reply, a lenient one and an event."""
        text, wanted = sent(template % before), received(template % after)
        for strict in (True, False):
            self.assertEqual(rewrite(text, rules, strict=strict), wanted)
        self.assertEqual(rewrite_events(b"data: %b\n\n" % text, rules), b"data: %b\n\n" % wanted)

    def test_openai_image_events(self):
        for kind in ("image_generation.partial_image", "image_edit.completed"):
            self.check("openai", f'{{%s,"type":"{kind}"}}', '"b64_json":"IMG"', '"url":"URL"')

    def test_openai_responses(self):
        call = '{"result":"%s","type":"image_generation_call"}'
        for template in ('{"output":[%s]}', '{"item":%s}', '{"response":{"output":[%s]}}'):
            self.check("openai", template % call)
        self.check("openai", '{"output":[{"type":"other","result":"%s"}]}', after="IMG")
        self.check("openai", '{"partial_image_%s}', 'b64":"IMG"', 'url":"URL"')

    def test_openai_chat(self):
        for holder in ('"message":{"images"', '"delta":{"content"'):
            template = '{"choices":[{' + holder + ':[{"image_url":{"url":"%s"}}]}}]}'
            self.check("openai", template, URI)

    def test_a1111_extras_and_progress(self):
        self.check("a1111", '{"html_info":"","image":"%s"}')
        self.check("a1111", '{"progress":0.5,"current_image":"%s"}')

    def test_cog_output_events(self):
        self.check("cog", '{"chunk":"%s","index":0}', URI)
        self.check("cog", '{"chunk":{"a":["%s"]},"index":0}', URI.replace("data", "DATA"))

    def test_runpod_handlers(self):
        for root in ('{"output":%s}', '{"output":[%s]}', '{"stream":[{"output":%s}]}'):
            for output in ('{"message":"%s"}', '{"images":["%s"]}', '{"image":"%s"}', '"%s"'):
                self.check("runpod", root % output)
            self.check("runpod", root % '{"a":{"image_url":"%s"},"n":1}', URI)
            template = root % '{"images":[{"type":%s}]}'
            self.check("runpod", template, '"base64","data":"IMG"', '"s3_url","data":"URL"')

    def test_a_key_with_other_uses_may_hold_other_text(self):
        for text in ("done", "two words", "https://127.0.0.1/a.png"):
            self.check("runpod", '{"output":{"message":"%s"}}', text, text)
            self.check("a1111", '{"image":"%s"}', text, text)

    def test_gemini_in_snake_case(self):
        template = '{"candidates":[{"content":{"parts":[{%s,"mime_type":"image/png"}}]}}]}'
        before, after = '"inline_data":{"data":"IMG"', '"file_data":{"file_uri":"URL"'
        self.check("gemini", template, before, after)
        self.check("gemini", f"[{template}]", before, after)

    def test_gemini_interactions(self):
        for template in (
            '{"steps":[{"content":[{"type":"image",%s}]}]}',
            '{"outputs":[{"type":"audio",%s}]}',
            '{"step":{"content":[{"type":"image",%s}]}}',
            '{"interaction":{"steps":[{"content":[{"type":"video",%s}]}]}}',
            '{"delta":{%s,"type":"image"}}',
        ):
            self.check("gemini", template, '"data":"IMG"', '"uri":"URL"')

    def test_imagen_and_veo(self):
        for template in ('{"predictions":[{%s}]}', '{"response":{"videos":[{%s}]}}'):
            self.check("gemini", template, '"bytesBase64Encoded":"IMG"', '"gcsUri":"URL"')
