"""Fractions for inputs whose names do not say whether they count."""

from tests.comfyui.driver_case import DriverCase
from tests.support.comfyui_case import chain, node, plain, save


class Fractions(DriverCase):
    def test_the_worker_says_which_inputs_take_them(self):
        # Written as 1.0, the radius passes for a measure.
        graph = chain(plain(), node("ImageBlur", blur_radius=1.0, sigma=1), save())
        fields = {"radius": "2.blur_radius", "sigma": "2.sigma"}
        self.begin(self.servers(), {"blur": (graph, fields)})
        reply = self.ask("blur", radius=2.5)
        self.assertEqual(reply.status_code, 400, reply.text)
        self.assertEqual(reply.json()["error"]["details"], {"field": "radius"})
        self.assertEqual(len(self.files(self.ask("blur", radius=2, sigma=2.5))), 1)
