from tests.soak.comfyui import ComfySoak
from tests.soak.run import Soak
from tests.support.case import FolderCase


class ShortSoak(FolderCase):
    def test_one_instance(self):
        self.assertEqual(Soak(self.folder, 1, seed=1, instances=1).run().problems, [])

    def test_three_instances(self):
        self.assertEqual(Soak(self.folder, 1, seed=1, instances=3).run().problems, [])

    def test_comfyui(self):
        self.assertEqual(ComfySoak(self.folder, 80, kills=3, seed=1).run().problems, [])
