import pytest
import torch

from gpuscan import jit

SCALE = """
#include <stdexcept>
using T = {{ type }};
// extern "C" void commented_out() {}
extern "C" double scale(const T* x, T* y, int n, float by, bool refuse) {
  if (refuse) throw std::runtime_error("refused");
  double total = 0;
  for (int i = 0; i < n; ++i) total += y[i] = x[i] * by + {{ shift }};
  return total;
}
"""


@pytest.fixture
def scale():
    return jit.load(SCALE, type="float", shift=1).scale


def test_a_string_template(scale):
    y = torch.empty(3)
    assert scale(torch.arange(3.0), y, 3, 2, False) == 9
    assert y.tolist() == [1, 3, 5] and y._version == 1
    with pytest.raises(RuntimeError, match="scale failed: refused"):
        scale(y, y, 3, 2, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_any_editor_saves_it(tmp_path, encoding):
    path = tmp_path / "my kernel; $(é).cpp.j2"
    path.write_bytes(SCALE.replace("\n", "\r\n").encode(encoding))
    x = torch.ones(2, dtype=torch.int64)
    assert jit.load(path, type="long", shift=5).scale(x, x, 2, 1, False) == 12


X = torch.ones(4)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((X, X, 4, 1.0), "takes 5 arguments, not 4"),
        ((X.double(), X, 4, 1.0, False), "argument 1 of scale must be float32"),
        ((X, X.to("meta"), 4, 1.0, False), "argument 2 of scale is on meta"),
        ((X[::2], X, 2, 1.0, False), "contiguous"),
        ((torch._neg_view(X), X, 4, 1.0, False), "lazy view"),
        ((X.clone().requires_grad_(), X, 4, 1.0, False), "gradient"),
        ((0, X, 4, 1.0, False), "must be a tensor"),
        ((X, X, X, 1.0, False), "argument 3 of scale must be a number"),
        ((X, X, 4.5, 1.0, False), "int32"),
        ((X, X, 2**31, 1.0, False), "does not fit"),
    ],
)
def test_mistakes_are_exceptions(scale, arguments, words):
    with pytest.raises((TypeError, ValueError, RuntimeError, OverflowError), match=words):
        scale(*arguments)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (SCALE, "'shift' is undefined"),
        ("int x;\n{% for %}", "line 2"),
        ("int hidden() { return 1; }", "exports nothing"),
        ("missing.cu.j2", "cannot read"),
    ],
)
def test_bad_templates(template, words):
    with pytest.raises(jit.TemplateError, match=words):
        jit.load(template, type="float")


def test_compile_errors_and_missing_names():
    with pytest.raises(jit.BuildError, match=r"template:8:.*nonsense"):
        jit.load(SCALE, type="float", shift="nonsense")
    with pytest.raises(AttributeError, match="exports scale, but no commented_out"):
        _ = jit.load(SCALE, type="float", shift=1).commented_out


def test_parameters_reach_only_the_source(tmp_path):
    text = f"$(touch {tmp_path}/made) `touch {tmp_path}/made` ../.."
    module = jit.load('extern "C" int size() { return sizeof "{{ template }}"; }', template=text)
    assert module.size() == len(text) + 1 and not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_cuda_on_the_current_stream():
    text = """
    #include <cuda_bf16.h>
    __global__ void twice(__nv_bfloat16* x) { x[threadIdx.x] = __hadd(x[threadIdx.x], x[threadIdx.x]); }
    extern "C" void run(cudaStream_t on, __nv_bfloat16* x, int n) { twice<<<1, n, 0, on>>>(x); }
    """  # noqa: E501
    run, x = jit.load(text).run, torch.zeros(8, device="cuda").bfloat16()
    run(x, 8)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        run(x.fill_(3), 8)
        assert x.tolist() == [6] * 8
    with pytest.raises(ValueError, match="move it to cuda"):
        run(x.cpu(), 8)
    with pytest.raises(RuntimeError, match="run failed: invalid"):
        run(x, 5000)
