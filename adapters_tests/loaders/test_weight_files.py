"""Weights as PyTorch, GGUF and ONNX write them, read by the line that our error gives."""

import re

import gguf
import huggingface_hub
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

import adapters
from adapters_tests.tools import assert_close, points

X, _ = points(5)


def blank():
    return adapters.Model(
        lambda params, x: x @ params["weight"].T + params["bias"],
        params={"weight": np.zeros((3, 4), "float32"), "bias": np.zeros(3, "float32")},
    )


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 3).requires_grad_(False)


def write_pytorch(layer, path):
    torch.save(layer.state_dict(), path)


def write_old_pytorch(layer, path):
    torch.save(layer.state_dict(), path, _use_new_zipfile_serialization=False)


def write_gguf(layer, path):
    writer = gguf.GGUFWriter(path, "linear")
    for name, tensor in layer.state_dict().items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_onnx(layer, path):
    arrays = [onnx.numpy_helper.from_array(t.numpy(), n) for n, t in layer.state_dict().items()]
    node = onnx.helper.make_node("Gemm", ["x", "weight", "bias"], ["y"], transB=1)
    graph = onnx.helper.make_graph([node], "linear", [], [], arrays)
    onnx.save(onnx.helper.make_model(graph), path)


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_pytorch, "w.pt"),
        (write_old_pytorch, "w.bin"),
        (write_gguf, "w.gguf"),
        (write_onnx, "w.onnx"),
    ],
)
def test_the_line_in_the_error_reads_the_file(tmp_path, layer, write, name):
    write(layer, path := str(tmp_path / name))
    model, scope = blank(), {"torch": torch, "gguf": gguf, "onnx": onnx}
    with pytest.raises(ValueError, match="Read it with") as caught:
        model.load_weights(path)
    exec(re.search("`(weights = .*)`", str(caught.value))[1], scope)
    model.load_weights(scope["weights"])
    assert_close(model.predict(X), layer(torch.tensor(X)).numpy())


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_the_advice_for_torchscript_reads_the_file(tmp_path, layer):
    torch.jit.trace(layer, torch.tensor(X)).save(path := str(tmp_path / "w.pt"))
    model = blank()
    with pytest.raises(ValueError, match=re.escape("torch.jit.load(path).state_dict()")):
        model.load_weights(path)
    model.load_weights(torch.jit.load(path).state_dict())
    assert_close(model.predict(X), layer(torch.tensor(X)).numpy())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_state_dict_loads(layer, dtype):
    model = blank()
    model.load_weights(layer.to(dtype).state_dict())
    assert_close(model.predict(X), layer.float()(torch.tensor(X)).numpy())


def in_one_file(net, folder):
    safetensors.torch.save_model(net, str(folder / "model.safetensors"))


def in_shards(net, folder):
    huggingface_hub.save_torch_model(net, folder, max_shard_size=50)


@pytest.mark.parametrize("save", [in_one_file, in_shards])
@pytest.mark.parametrize("used", ["first", "second"])
def test_a_shared_layer_loads_by_either_name(tmp_path, layer, save, used):
    save(torch.nn.ModuleDict({"first": layer, "second": layer}), tmp_path)
    model = blank()
    model.load_weights(tmp_path, rename={f"{used}.{name}": name for name in ("weight", "bias")})
    assert_close(model.predict(X), layer(torch.tensor(X)).numpy())
