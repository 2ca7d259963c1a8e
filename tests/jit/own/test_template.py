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
        ('#if 0\nextern "C" int hidden() { return 1; }\n#endif', "exports nothing"),
        ("missing.cu.j2", "cannot read"),
        ("int x;\nstd::vector<int> v{{4,5}};", r"line 2: ..4,5.. would be.*{% raw %}"),
        ("std::vector<int> v({{4}});", "line 1.*{% raw %}"),
        ("Pair p{{a, b}};", "'a' is undefined.*{% raw %}"),
        ("int m[2][2] = {{1, 2}, {3, 4}};", "line 1.*{% raw %}"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does not use type")
def test_bad_templates(template, words):
    with pytest.raises(jit.TemplateError, match=words):
        jit.load(template, type="float")


def test_compile_errors_and_missing_names():
    with pytest.raises(jit.BuildError, match=r"template:8:.*nonsense"):
        jit.load(SCALE, type="float", shift="nonsense")
    with pytest.raises(AttributeError, match="exports scale, but no commented_out"):
        _ = jit.load(SCALE, type="float", shift=1).commented_out


EXPORTS = r"""
#include <functional>
#define CONSTANT(name, value) extern "C" int name() { return value; }
CONSTANT(by_macro, 1)
extern "C" {
#include <math.h>
static int hidden() { return '}'; }
struct Point { int x() { return 1; } };
int table[] = {2'000, 2}, (*pointer)() = nullptr;
int in_a_block() { return table[1]; }
extern "C++" int overloaded(int) { return 0; }
}
extern "C" __attribute__((noinline)) auto decorated() noexcept -> int { return 3; }
namespace outer::inner { namespace {
const char* text = R"x(extern "C" int quoted() { )" )x";
extern "C" int nested() { return 4; }
} }
extern "C" int declared(), elsewhere();
int declared() try { return 5; } catch (...) { return 0; }
#if 0
extern "C" int left_out() { return 0; }
#endif
std::function<int(int)> plain() { return {}; }
#define T float
extern "C" [[nodiscard]] int result(T by = T(1)) { return 6; }
"""


def test_exports_are_what_the_compiler_sees():
    module = jit.load(EXPORTS, jit.Options(["-Wall", "-Wextra", "-Wno-unused", "-Werror"]))
    names = ["by_macro", "in_a_block", "decorated", "nested", "declared"]
    assert repr(module) == f"<gpuscan.jit.Module inline: {', '.join(names)}, result>"
    assert [getattr(module, name)() for name in names] + [module.result(1)] == [1, 2, 3, 4, 5, 6]


def test_how_parameters_are_printed(tmp_path):
    (tmp_path / "part.j2").write_text("{{ dtype }} {{ dtype == wanted }} {{ 'a' if dtype }}")
    text = '{{ on }} {{ on | int }} {{ on | string }} {{ 4 }} {% include "part.j2" %} {{ "{{" }}'
    (path := tmp_path / "main.j2").write_text(f'extern "C" void f() {{}} // {text}')
    with pytest.warns(UserWarning, match="does not use extra_cflags;.*Options") as caught:
        module = jit.load(path, on=True, dtype=torch.int64, wanted=torch.long, extra_cflags=["-O3"])
    assert module.source.endswith("// true 1 True 4 long true a {{")
    assert [warning.filename for warning in caught] == [__file__]


def test_a_header_through_a_macro_is_refused(tmp_path):
    (tmp_path / "value.h").write_text("#define VALUE 1")
    text = '#define HEADER {{ header }}\n#include HEADER\nextern "C" int f() { return 1; }'
    assert jit.load(text, header="<limits.h>").f() == 1
    with pytest.raises(jit.TemplateError, match=r"value\.h through a macro"):
        jit.load(text, header=f'"{tmp_path}/value.h"')


def test_text_that_is_not_utf_8(tmp_path):
    main, part = tmp_path / "main.j2", tmp_path / "part.h"
    main.write_bytes('// é\nextern "C" int size() { return sizeof "e"; }'.encode("latin-1"))
    assert jit.load(main).size() == 2
    part.write_bytes('/* é\n */ char text[] = "é";'.encode("latin-1"))
    for text in ('#include "part.h"', '{% include "part.h" %}'):
        main.write_text(text)
        with pytest.raises(jit.TemplateError, match=r"part\.h(, line 2)? is not UTF-8"):
            jit.load(main)
    with pytest.raises(jit.TemplateError, match="line 2 is not UTF-8"):
        jit.load(part)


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
