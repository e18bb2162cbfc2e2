import json

from hairproxy.comfyui.inventory import obstacles
from hairproxy.config.values import ConfigError
from tests.comfyui.workflows import GRAPH, WorkflowCase
from tests.support.comfyui_case import chain, node, plain, save

NAMED_BY_TEXT = {
    "1": node("PrimitiveString", value="s3cret"),
    "2": node("StringConcatenate", string_a=["1", 0], string_b=""),
    "3": node("SaveImage", filename_prefix=["2", 0]),
}


class Loading(WorkflowCase):
    def fault(self, inputs, graph=GRAPH):
        return str(self.assertRaises(ConfigError, self.load, inputs, graph))

    def test_each_slip_in_a_file_is_named_and_shows_no_value(self):
        text = node("CLIPTextEncode", text="s3cret")
        for graph, message in (
            ({"nodes": [text], "links": []}, "is in the editor's format"),
            ({"input": {"workflow": GRAPH}}, "is not a workflow in the API format"),
            (GRAPH | {"7": {"inputs": text["inputs"]}}, "node 7 has no class_type"),
            (GRAPH | {"version": 1}, "version is not a node"),
            (GRAPH | {"7": node("A", a=["70", 0])}, "7.a is linked to node 70, which is not"),
            (GRAPH | {"7": node("A", a=[3, 0])}, "the node's id needs quotes"),
            (GRAPH | {"7": node("A", a="s3cret\ud800")}, "half of a"),
            ({"1": text}, "has no output node"),
            (b'{"1": "s3cret",\n}', "line 2"),
        ):
            self.assertIn(message, self.fault({}, graph))
            self.assertNotIn("s3cret", self.fault({}, graph))

    def test_each_slip_in_a_field_is_named(self):
        for place, message in (
            ("3.sead", "inputs.a: 3.sead: node 3 has no input sead; did you mean 3.seed?"),
            ("3.inputs.seed", "did you mean 3.seed?"),
            ("3.x", "(it has: seed, cfg, denoise)"),
            ("33.seed", "there is no node 33; did you mean 3.seed?"),
            ("KSampler.cfg", "did you mean 3.cfg?"),
            ("seed", "expected a node's id, a dot and an input, as in 3.seed; did you mean"),
            ("3.positive", "is a link from another node; name an input of node 6 (it has: text)"),
            ("4.ckpt_name", "names a model file on the worker"),
            (["10.image", "6.text"], "some of its inputs take a file"),
        ):
            self.assertIn(message, self.fault({"a": place}))

    def test_two_fields_cannot_set_one_input(self):
        self.assertIn("the field a already sets 3.seed", self.fault({"a": "3.seed", "b": "3.seed"}))

    def test_a_path_cannot_be_a_field(self):
        graph = {"1": node("Image Save", output_path="")}
        self.assertIn("is a path or a URL", self.fault({"a": "1.output_path"}, graph))

    def test_text_that_reaches_a_files_name_cannot_be_a_field(self):
        self.assertIn("linked into 3.filename_prefix", self.fault({"a": "1.value"}, NAMED_BY_TEXT))

    def test_an_id_may_have_a_colon_and_an_input_a_dot(self):
        (target,) = self.load({"a": "12:3.tile.width"}).fields["a"]
        self.assertEqual((target.node, target.input, target.saved), ("12:3", "tile.width", 64))

    def test_the_graph_is_the_same_however_it_is_saved(self):
        noted = {key: one | {"is_changed": ["0f"]} for key, one in GRAPH.items()}
        text = json.dumps(GRAPH, indent=2).replace("\n", "\r\n")
        for saved in (noted, {"prompt": GRAPH}, text.encode("utf-8-sig"), text.encode("utf-16")):
            self.assertEqual(self.load(graph=saved).graph, GRAPH)

    def test_what_is_valid_but_useless_is_warned_of(self):
        graph = chain(plain(), node("PreviewImage")) | {"3": plain()}
        previews, idle = self.load({"a": "3.color", "b": "1.color"}, graph).warnings()
        self.assertIn("only previews", previews)
        self.assertIn("the field a changes nothing", idle)


class Obstacles(WorkflowCase):
    def found(self, saved, declared, field=False, **more):
        """For a worker that says this of the one input of a node."""
        graph = chain(node("A", a=saved), save()) | more
        types = {"A": {"input": {"required": {"a": declared}}}, "SaveImage": {"output_node": True}}
        return list(obstacles(self.load({"f": "1.a"} if field else {}, graph), types))

    def test_a_model_file_in_either_form_of_list(self):
        for declared in ([["xl/b.ckpt"]], ["COMBO", {"options": ["xl/b.ckpt"]}]):
            self.assertEqual(self.found("xl/b.ckpt", declared), [])
            wanted = "lacks the model file xl\\b.ckpt (1.a); it has xl/b.ckpt"
            self.assertEqual(self.found("xl\\b.ckpt", declared), [wanted])

    def test_a_saved_picture_is_needed_unless_a_field_replaces_it(self):
        declared = [[], {"image_upload": True}]
        self.assertEqual(self.found("a.png", declared), ["lacks the file a.png (1.a)"])
        self.assertEqual(self.found("a.png", declared, field=True), [])

    def test_a_node_that_no_output_needs_may_lack_its_model(self):
        self.assertEqual(self.found("a.pt", [["a.pt"]], unused=node("A", a="b.pt")), [])

    def test_a_text_field_that_the_worker_takes_for_a_file(self):
        (fault,) = self.found("None", [["None", "a.safetensors"]], field=True)
        self.assertIn("takes 1.a (the field f) for a file's name", fault)

    def test_an_input_that_a_newer_node_wants_or_takes_fractions_for(self):
        workflow = self.load({"f": "1.size"}, {"1": node("A", size=2)})
        required = {"size": ["FLOAT"], "mode": ["STRING"]}
        types = {"A": {"input": {"required": required}, "output_node": True}}
        wanted, fraction = obstacles(workflow, types)
        self.assertIn("wants an input 1.mode", wanted)
        self.assertIn("write it as 2.0", fraction)

    def test_a_number_that_is_saved_in_quotes(self):
        (fault,) = self.found("8", ["INT", {}], field=True)
        self.assertIn("without quotes", fault)

    def test_no_output_node(self):
        workflow = self.load({}, {"1": node("A")})
        self.assertEqual(list(obstacles(workflow, {"A": {}})), ["finds no output node in it"])
