"""llama.cpp's server, with a tiny model of random weights that babbles single letters."""

from tests.support.processes import Process, free_port
from tests.support.servers import program

WIDTH, INNER, LETTERS, CONTEXT = 64, 128, "abcdefghij", 32768


def write_model(path):
    import gguf
    import numpy

    def noise(*shape):
        return numpy.random.default_rng(shape).standard_normal(shape, "f") / 10

    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [f"▁{letter}" for letter in LETTERS]
    model = gguf.GGUFWriter(path, "llama")
    model.add_context_length(CONTEXT)
    model.add_embedding_length(WIDTH)
    model.add_feed_forward_length(INNER)
    model.add_block_count(1)
    model.add_head_count(4)
    model.add_layer_norm_rms_eps(1e-5)
    model.add_tokenizer_model("llama")
    model.add_token_list(tokens)
    model.add_token_scores([0.0] * len(tokens))
    model.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(LETTERS))
    output = numpy.zeros((len(tokens), WIDTH), "f")
    output[-len(LETTERS) :] = 100 * noise(len(LETTERS), WIDTH)
    tensors = {"token_embd": noise(len(tokens), WIDTH), "output": output}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[name] = numpy.ones(WIDTH, "f")
    tensors |= {f"blk.0.attn_{part}": noise(WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
    tensors |= {f"blk.0.ffn_{part}": noise(INNER, WIDTH) for part in ("gate", "up")}
    tensors["blk.0.ffn_down"] = noise(WIDTH, INNER)
    for name, tensor in tensors.items():
        model.add_tensor(f"{name}.weight", tensor)
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()


class Llama(Process):
    def __init__(self, folder, name, key):
        port, server, model = free_port(), program("llama-server"), folder / "tiny.gguf"
        if not model.exists():
            write_model(model)
        command = [server, "--host", "127.0.0.1", "--port", port, "--model", model, "--offline"]
        command += ["--alias", name, "--api-key", key, "--threads", 1, "--parallel", 1]
        super().__init__([*command, "--ctx-size", CONTEXT], folder, port)

    def ready(self):
        return "server is listening" in self.log
