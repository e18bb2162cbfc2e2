"""What the pooled server makes of a worker's nodes, and of a prompt for them."""

import json

from twisted.trial.unittest import SynchronousTestCase

from hairproxy.comfyui.pooled.nodes import by_role, combined, read_node_types
from hairproxy.comfyui.pooled.vetting import Refused, Vetted, parse
from tests.support.comfyui_case import node

STAGED = f"hairproxy-{'0' * 32}.bin"
TEXT = ["STRING", {}]
INPUTS = {
    "LoadImage": {"image": [["theirs.png"], {"image_upload": True, "default": "theirs.png"}]},
    "LoadVideo": {"file": ["COMBO", {"options": ["theirs.mp4"], "video_upload": True}]},
    "LoadLatent": {"latent": [["theirs.latent"]]},
    "Custom": {"pick": [["None", "theirs.png", STAGED]]},
    "Folder": {"folder": [["theirs"]]},
    "Model": {"ckpt_name": [["sd/a.safetensors"]]},
    "ByPath": {"video_path": TEXT},
    "Label": {"label": TEXT},
    "Prose": {"value": ["STRING", {"multiline": True}]},
    "Number": {"value": ["FLOAT", {"default": float("nan")}]},
}
TYPES = read_node_types(
    json.dumps(
        {name: {"input": {"required": one}, "output_node": True} for name, one in INPUTS.items()}
        | {"Inner": {"input": {"required": {}}, "output_node": False}}
    ).encode()
)


def vet(graph, **more):
    return Vetted(parse(json.dumps({"prompt": graph, **more}).encode()), TYPES)


def shown(class_type, *uploads):
    entry = json.loads(b"".join(TYPES[class_type].text(by_role(list(uploads)))))
    return next(iter(entry["input"]["required"].values()))


class ObjectInfo(SynchronousTestCase):
    def test_no_file_of_the_workers_shows(self):
        for name in INPUTS:
            self.assertNotRegex(json.dumps(shown(name)), "theirs|hairproxy")

    def test_each_loader_lists_the_uploads_that_it_takes(self):
        uploads = ("b.png", "a.mp4")
        self.assertEqual(shown("LoadImage", *uploads)[0], ["b.png"])
        self.assertEqual(shown("LoadVideo", *uploads)[1]["options"], ["a.mp4"])
        self.assertEqual(shown("LoadLatent", *uploads)[0], ["a.mp4", "b.png"])

    def test_choices_that_are_no_uploads_stay(self):
        self.assertEqual(shown("Custom", "a.png"), [["None", "a.png"]])
        self.assertEqual(shown("Model", "a.png"), [["sd/a.safetensors"]])

    def test_the_models_of_all_workers_are_listed(self):
        def worker(models, modes):
            inputs = {"model_name": [models], "mode": [modes]}
            return read_node_types(json.dumps({"Up": {"input": {"required": inputs}}}).encode())

        types = combined(worker([], ["fast"]), worker(["b.pth"], ["fast", "new"]))
        types = combined(types, worker(["a.pth", "b.pth"], []))
        inputs = json.loads(b"".join(types["Up"].text({})))["input"]["required"]
        self.assertEqual(inputs, {"model_name": [["b.pth", "a.pth"]], "mode": [["fast"]]})

    def test_other_documents_are_refused(self):
        for body in (b"", b"[]", b"{}", b"<html>", b'{"a": 1}', b'{"a": {"input": {}}', b"\xff"):
            self.assertRaises(ValueError, read_node_types, body)


class Vetting(SynchronousTestCase):
    def refusal(self, work, *arguments, **options):
        return self.assertRaises(Refused, work, *arguments, **options).body

    def named(self, class_type, value):
        (name,) = INPUTS[class_type]
        vetted = vet({"1": node(class_type, **{name: value}), "2": node("Inner")})
        return [one.file for one in vetted.named]

    def test_a_body_that_is_no_prompt_is_refused(self):
        bodies = (b"", b"[]", b'{"prompt": []}', b'{"prompt": {"1": 1}}', b"[" * 100_000)
        for body in (*bodies, b'{"prompt": {}, "client_id": "\\ud800"}'):
            self.assertEqual(self.refusal(parse, body)["error"]["type"], "invalid_prompt")
        self.assertEqual(self.refusal(parse, b"{}")["error"]["type"], "no_prompt")

    def test_a_body_that_is_nested_too_deep_is_refused(self):
        graph = {"1": node("Label", label=json.loads("[" * 200 + "]" * 200))}
        self.assertIn("nested", self.refusal(vet, graph)["error"]["details"])

    def test_a_node_needs_a_known_class(self):
        for one in ({}, {"class_type": []}, node("Other"), {"class_type": "Label", "inputs": 1}):
            self.assertEqual(self.refusal(vet, {"1": one})["error"]["type"], "invalid_prompt")

    def test_a_prompt_needs_an_output_among_its_targets(self):
        graph = {"1": node("Inner"), "2": node("Label", label="")}
        body = self.refusal(vet, graph, partial_execution_targets=["1"])
        self.assertEqual(body["error"]["type"], "prompt_no_outputs")

    def test_a_missing_input_or_node_is_refused_with_its_place(self):
        faulty = {"required_input_missing": {}, "bad_linked_input": {"label": ["9", 0]}}
        for kind, inputs in faulty.items():
            about = self.refusal(vet, {"1": node("Label", **inputs)})["node_errors"]["1"]
            self.assertEqual(
                (about["errors"][0]["type"], about["dependent_outputs"]), (kind, ["1"])
            )

    def test_one_sound_output_is_enough(self):
        self.assertEqual(
            vet({"1": node("Label"), "2": node("Label", label="")}).outputs, ["1", "2"]
        )

    def test_every_way_to_name_a_file_is_found(self):
        for class_type, name in (
            ("LoadImage", "anything"),
            ("Custom", "theirs.png"),
            ("Custom", STAGED),
            ("Folder", "theirs"),
            ("ByPath", "output"),
            ("Label", "a [output]"),
            ("Label", "a [temp]"),
            ("Label", "/srv/output/a"),
            ("Model", "../output/a.safetensors"),
        ):
            self.assertEqual(self.named(class_type, name), [name])
            self.assertEqual(self.named(class_type, {"__value__": name}), [name])

    def test_a_file_cannot_be_named_by_another_node_or_inside_a_value(self):
        for class_type in ("LoadImage", "Custom", "ByPath"):
            self.assertEqual(self.named(class_type, ["2", 0]), [None])
        self.assertEqual(self.named("Label", {"files": ["a.png [output]"]}), [None])

    def test_what_names_no_file_is_left_alone(self):
        for class_type, value in (
            ("Model", "sd/a.safetensors"),
            ("Custom", "None"),
            ("ByPath", ""),
            ("Label", ["2", 0]),
            ("Prose", "/imagine a.png"),
        ):
            self.assertEqual(self.named(class_type, value), [])

    def test_a_file_that_is_not_the_callers_is_refused(self):
        vetted = vet({"1": node("LoadImage", image="a.png")})
        self.assertEqual(list(self.refusal(vetted.do_without, vetted.named)["node_errors"]), ["1"])

    def test_a_file_that_would_not_be_read_is_left_out(self):
        graph = {"1": node("LoadImage", image="a.png"), "2": node("Label", label="", ui="/view")}
        vetted = vet(graph, partial_execution_targets=["2"])
        vetted.do_without(vetted.named)
        self.assertEqual(vetted.graph, {"1": node("LoadImage"), "2": node("Label", label="")})
