"""A real model on a loopback port, served by llama.cpp. As a script, it converts SmolLM2's weights to a GGUF file."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

# Read at import, since each test loses the WAYPOST_ variables and the current directory.
_MODEL = Path(given).resolve() if (given := os.environ.get("WAYPOST_TEST_MODEL")) else None

# SmolLM2's own template has no tools, and a model this small calls one only after an example.
_TEMPLATE = """\
{%- if tools %}<|im_start|>system
You are an expert in composing functions. You have access to the following tools:
<tools>{{ tools | map(attribute="function") | list | tojson }}</tools><|im_end|>
<|im_start|>user
Fetch message 3.<|im_end|>
<|im_start|>assistant
<tool_call>[{"name": "fetch_message", "arguments": {"message": 3}}]</tool_call><|im_end|>
<|im_start|>user
<tool_response>Hello.</tool_response><|im_end|>
<|im_start|>assistant
Done. The message is Hello.<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ "user" if message.role == "tool" else message.role }}
{% if message.role == "tool" %}<tool_response>{{ message.content }}</tool_response>
{%- else %}{{ message.content or "" }}{% endif %}
{%- if message.tool_calls %}<tool_call>[
{%- for call in message.tool_calls %}{{ "" if loop.first else ", " -}}
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
{%- endfor %}]</tool_call>{% endif %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}
"""


def missing():
    """Why no model can be served, or None."""
    if _MODEL is None:
        return "WAYPOST_TEST_MODEL does not name a GGUF file."
    if not shutil.which("llama-server"):
        return "llama-server is not on the PATH. Install conda-forge's llama.cpp package."
    return None


@contextlib.contextmanager
def serving(context_tokens):
    """Yields the base URL for an `openai` client. The server's log is llama.log in the current directory."""
    from support.servers import _free_port, _Janitor  # the script runs without psycopg
    from support.world import until_sync

    port, log, directory = _free_port(), Path("llama.log"), Path("llama").resolve()
    directory.mkdir()
    (template := directory / "template.jinja").write_text(_TEMPLATE)
    options = f"--host 127.0.0.1 --port {port} --ctx-size {context_tokens} --parallel 1 --threads 1 --jinja"
    command = [shutil.which("llama-server"), *options.split(), "--model", _MODEL, "--chat-template-file", template]
    with contextlib.ExitStack() as cleanup:
        cleanup.callback((janitor := _Janitor(directory)).finish)
        output = cleanup.enter_context(log.open("wb"))
        server = cleanup.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
        janitor.watch(server.pid, signal.SIGKILL)
        cleanup.callback(janitor.forget)
        cleanup.callback(server.kill)
        until_sync(lambda: server.poll() is not None or _is_ready(port))
        assert server.returncode is None, log.read_text(errors="replace")[-3000:]
        yield f"http://127.0.0.1:{port}/v1"


def _is_ready(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def convert(folder, target):
    """conda-forge's llama.cpp comes without its converter."""
    import gguf
    import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
    from safetensors.numpy import load_file

    config, tokenizer = (json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer"))
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    ids, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(len(ids))])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(folder / "model.safetensors").items():
        tensor = stored.astype("float32")
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates adjacent pairs, and Transformers halves
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), sys.argv[2])
