"""Every check and example, each in an environment of its own. `nox --list` shows them."""

import itertools
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2026.10"
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.allow_parallel = True
# The longest start first, so that `nox -j auto` keeps every core busy to the end.
nox.options.sessions = [
    *("core", "examples", "newest", "distributed"),
    *("keras", "treex", "linen", "haiku", "nnx", "equinox", "types", "lint"),
]

# uv installs no bytecode, so without a cache of it every child process would import slowly.
ENV = {"KERAS_BACKEND": "jax", "PYTHONDONTWRITEBYTECODE": None}
EVERY_EXTRA = ".[examples,cloud,orbax,export,plot,tensorboard]"
PYTEST = ["pytest", "pytest-xdist", "safetensors"]
CORE_TEST_NEEDS = ["scikit-learn", "pandas", "polars", "tensorboard"]
S3_SERVER = ["moto[s3]", "flask", "flask-cors"]
EXAMPLE_NEEDS = ["ott-jax", "pillow", "jraph"]
# Treex caps Python at 3.10, but runs on today's through enable_treex().
TREEX = ["--no-deps", "treex==0.6.12", "treeo==0.0.10"]
TREEX_NEEDS = ["einops", "pyyaml", "certifi"]
# What Colab has of the packages that we use with no floor of our own.
BESIDE_FLOORS = [
    *("rich==13.9.4", "scipy==1.16.3", "pandas==2.2.3", "polars==1.35.2"),
    *("protobuf==5.29.6", "tensorboard==2.20.0"),
]
TORCH = "torch==2.13.0"  # Installed by pip, which can be configured to take the CPU build.
WILD = [
    *("jraph", "flowjax", "paramax", "diffrax", "distrax", "e3nn-jax", "equimo", "penzai"),
    *("jax-resnet", "haiku-geometric"),
    *("filelock", "h5py", "regex", "pillow", "requests", "tqdm"),  # For flaxmodels.
]
WILD_ALONE = ["flaxmodels"]  # It asks for a `dataclasses` that would hide Python's own.
EXTRA_OF = {
    "linen": "flax",
    "nnx": "flax",
    "haiku": "haiku",
    "equinox": "equinox",
    "treex": "flax",
    "keras": "keras",
}
EVERY_BACKEND = [f"--backend={name}" for name in ("core", *EXTRA_OF)]
# These read or rewrite JAX's traced programs, which is what a new JAX is likeliest to break.
NEAR_JAX = [
    "adapters_tests/calling/test_modes.py",
    "adapters_tests/reports",
    "adapters_tests/workflow/test_nan_source.py",
    "adapters_tests/training/test_fused_attention.py",
    *(
        f"adapters_tests/training/test_{name}.py"
        for name in ("precision", "export", "initialize", "sharing", "jax_errors")
    ),
]

KILLS = [f"adapters_tests/distributed/test_{name}.py" for name in ("processes", "preemption")]
COSTLY_IN_CI = [
    "adapters_tests/docs/test_examples.py",
    "adapters_tests/from_keras/test_keras_guides.py",
    "adapters_tests/ensembles",
    "adapters_tests/training/test_callback_changes.py",
]


def install(session: nox.Session, project: str, *others: str, treex: bool = False) -> None:
    session.install("-e", project, *others, *(TREEX_NEEDS if treex else []))
    if treex:
        session.install(*TREEX)


def quick_compiler(session: nox.Session) -> dict[str, str]:
    """Compiling is most of a test's time, and these settings nearly halve it."""
    flags = "--xla_cpu_parallel_codegen_split_count=1"
    if session.python is None and sys.version_info < (3, 12):  # JAX 0.10; 0.12 lacks this flag.
        flags += " --xla_cpu_use_fusion_emitters=false"
    return {
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
        "XLA_FLAGS": flags,
    }


def pytest(session: nox.Session, *arguments: str, quick: bool = False) -> None:
    workers = [] if session.parallel else ["-n", "auto", "--maxprocesses=4", "--dist=worksteal"]
    env = ENV | (quick_compiler(session) if quick else {})
    session.run("pytest", "-q", *workers, *arguments, *session.posargs, env=env)


def newest_python() -> str:
    """The newest Python from 3.13 on, on the PATH or in pyenv; failing that, uv fetches 3.13."""
    candidates = [shutil.which(f"python3.{minor}") for minor in range(20, 12, -1)]
    if shutil.which("pyenv"):
        root = subprocess.run(["pyenv", "root"], capture_output=True, text=True).stdout.strip()
        for minor in range(20, 12, -1):
            candidates += map(str, Path(root).glob(f"versions/3.{minor}.*[0-9]/bin/python"))
    for path in filter(None, candidates):
        # A pyenv shim is on the PATH even when its version is not selected, and then fails.
        if subprocess.run([path, "--version"], capture_output=True).returncode == 0:
            return path
    return "3.13"


@nox.session
def demo(session: nox.Session) -> None:
    """The main example: one network in each framework, trained on the digits."""
    install(session, ".[examples]", treex=True)
    session.run("python", "examples/compare_backends.py", env=ENV)


@nox.session
def quick(session: nox.Session) -> None:
    """For use while working: the core's tests, and each backend's contract and training loop."""
    install(session, EVERY_EXTRA, *CORE_TEST_NEEDS, *PYTEST, treex=True)
    pytest(session, *EVERY_BACKEND, "--quick", quick=True)


@nox.session
def costly(session: nox.Session) -> None:
    """Kills of two processes, the examples, Keras's guides, and ensembles on each backend."""
    install(session, EVERY_EXTRA, *CORE_TEST_NEEDS, *PYTEST, *EXAMPLE_NEEDS, *S3_SERVER, treex=True)
    for tests in (KILLS, COSTLY_IN_CI):  # `distributed` simulates four devices.
        pytest(session, *EVERY_BACKEND, "--full", "-m", "costly", *tests, quick=True)


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff on all code, and the import layers."""
    install(session, ".", "ruff", "import-linter")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", "--exclude", "*.md", ".")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Mypy on the source."""
    install(session, ".", "mypy", "types-tqdm")
    session.run("mypy")


@nox.session
def core(session: nox.Session) -> None:
    """The tests that need no model framework, with none installed."""
    install(session, ".[export,plot,sklearn,tensorboard]", *CORE_TEST_NEEDS, *PYTEST)
    pytest(session, "--backend=core", "-m", "not bits", quick=True)
    pytest(session, "--backend=core", "-m", "bits")  # Equal bits must survive the optimizations.


def backend_session(name: str, extra: str) -> None:
    def run(session: nox.Session) -> None:
        install(session, f".[{extra},export,sklearn]", *PYTEST, treex=name == "treex")
        pytest(session, f"--backend={name}", quick=True)

    run.__doc__ = f"The tests of {name}, with that framework alone."
    nox.session(name=name)(run)


for backend, backend_extra in EXTRA_OF.items():
    backend_session(backend, backend_extra)


@nox.session(python=newest_python())
def newest(session: nox.Session) -> None:
    """Each backend's contract and hand-written loop, and the code nearest JAX, on the newest."""
    install(session, EVERY_EXTRA, "--upgrade", *CORE_TEST_NEEDS, *PYTEST, treex=True)
    pytest(session, "--backend=core", *NEAR_JAX, quick=True)
    pytest(session, *EVERY_BACKEND, "-m", "essential", quick=True)


@nox.session
@nox.parametrize("python", [sys.executable, newest_python()], ids=["this", "newest"])
def full(session: nox.Session) -> None:
    """Every test on every family, and the examples, on this Python and on the newest."""
    needs = [*CORE_TEST_NEEDS, *PYTEST, *EXAMPLE_NEEDS, *S3_SERVER]
    install(session, EVERY_EXTRA, "--upgrade", *needs, treex=True)
    for folder in ("adapters_tests", "adapters_tests/distributed", "adapters_tests/docs"):
        pytest(session, *EVERY_BACKEND, "--full", folder)


@nox.session
def distributed(session: nox.Session) -> None:
    """Four simulated devices, two real processes, and buckets on an S3 server."""
    install(session, ".[examples,cloud,orbax,export]", *PYTEST, *S3_SERVER, treex=True)
    pytest(session, *EVERY_BACKEND, "adapters_tests/distributed", quick=True)


@nox.session
def examples(session: nox.Session) -> None:
    """The quick examples, the code in the docs, and the tests that mix frameworks."""
    install(session, EVERY_EXTRA, *CORE_TEST_NEEDS, *PYTEST, *EXAMPLE_NEEDS, treex=True)
    pytest(session, *EVERY_BACKEND, "adapters_tests/docs", quick=True)
    pytest(session, *EVERY_BACKEND, "-m", "backend", "adapters_tests/backends", quick=True)


@nox.session
def torch(session: nox.Session) -> None:
    """PyTorch modules and Transformers models, against PyTorch itself."""
    # The files of the distributed tests import the other frameworks.
    install(session, EVERY_EXTRA, *PYTEST, "transformers", "datasets", "pip")
    session.run("python", "-m", "pip", "install", "-q", TORCH)
    pytest(session, "--backend=torch", "--full", quick=True)
    for tests in ("adapters_tests/distributed", "adapters_tests/docs/test_features.py"):
        pytest(session, "--backend=torch", "--full", tests, quick=True)


@nox.session
def loaders(session: nox.Session) -> None:
    """Grain, PyTorch, Hugging Face and Arrow data; PyTorch, GGUF and ONNX weights; and MLflow."""
    mlflow = "mlflow-skinny", "sqlalchemy", "alembic"
    install(session, ".", *PYTEST, "grain", "datasets", "pillow", "gguf", "onnx", *mlflow, "pip")
    session.run("python", "-m", "pip", "install", "-q", TORCH, "torchdata")
    session.run("pytest", "-q", "--backend=core", "adapters_tests/loaders")


@nox.session
def pretrained(session: nox.Session) -> None:
    """The examples that fine-tune GPT-2 and a ResNet from Hugging Face, and PyTorch's logits."""
    install(session, ".[flax]", *PYTEST, "scikit-learn", "pillow", "transformers", "pip")
    session.run("python", "-m", "pip", "install", "-q", TORCH)
    session.run("pytest", "-q", "--backend=core", "adapters_tests/pretrained")


def examples_by_install_lines() -> dict[tuple[str, ...], list[Path]]:
    """An example's lines are in examples/README.md, the pages its row links to, and its text."""
    index, groups = Path("examples/README.md"), {}
    for script, row in re.findall(r"^\| \[.*?\]\((.*?\.py)\)(.*)", index.read_text("utf-8"), re.M):
        files = [index.name, *re.findall(r"\((\S*\.md)", row), script]
        text = "\n".join((index.parent / file).read_text("utf-8") for file in files)
        lines = re.findall(r"^(?:Run: )?(pip install .*?)(?: &&|$)", text, re.M)
        groups.setdefault(tuple(lines), []).append((index.parent / script).absolute())
    return groups


@nox.session(venv_backend="venv", reuse_venv=False)
@nox.parametrize(
    ("lines", "scripts"),
    [nox.param(*group, id=group[1][0].stem) for group in examples_by_install_lines().items()],
)
def installs(session: nox.Session, lines: tuple[str, ...], scripts: list[Path]) -> None:
    """Each example in a fresh environment, after the pip lines that a reader would type."""
    for line in lines:
        session.run(*shlex.split(line), silent=True)
    with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
        for script in scripts:
            session.run("python", script, env={"KERAS_BACKEND": None, "PYTHONPATH": None})


@nox.session
def wild(session: nox.Session) -> None:
    """Models from other people's packages, each wrapped as a user would first type it."""
    install(session, ".[examples]", *PYTEST, *WILD)
    session.install("--no-deps", *WILD_ALONE)
    pytest(session, "adapters_tests/wild", quick=True)


@nox.session
def onnx(session: nox.Session) -> None:
    """A module from each backend, through jax2onnx into ONNX Runtime."""
    install(session, ".[examples,export]", *PYTEST, "jax2onnx", "onnxruntime", "pip", treex=True)
    session.run("python", "-m", "pip", "install", "-q", TORCH, "onnxscript")
    session.run("pytest", "-q", *EVERY_BACKEND, "--backend=torch", "adapters_tests/onnx", env=ENV)


@nox.session(reuse_venv=False)
def floors(session: nox.Session) -> None:
    """The tests, with the lowest versions that pyproject.toml allows."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    del project["optional-dependencies"]["torch"]  # `nox -s torch` runs on its floor.
    needs = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    lowest = [need.replace(">=", "==") for need in needs if ">=" in need]
    others = *BESIDE_FLOORS, *CORE_TEST_NEEDS, *PYTEST, *S3_SERVER
    install(session, EVERY_EXTRA, *lowest, *others, treex=True)
    pytest(session, *EVERY_BACKEND)
    pytest(session, *EVERY_BACKEND, "adapters_tests/distributed")


@nox.session
def package(session: nox.Session) -> None:
    """Install from a wheel and from git, with no extra and with each alone, and train."""
    root, uv = Path.cwd(), nox.virtualenv.UV
    extras = nox.project.load_toml("pyproject.toml")["project"]["optional-dependencies"]
    del extras["torch"]  # uv would download its build for CUDA.
    with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
        session.run(uv, "build", "-q", "--out-dir", outside, str(root), external=True)
        [wheel] = Path(outside).glob("*.whl")
        script = shutil.copy(root / "adapters_tests" / "installed.py", outside)
        for source in (wheel.as_uri(), f"git+{root.as_uri()}"):
            for extra in ("", *extras):
                wanted = f"jax-adapters{f'[{extra}]' if extra else ''} @ {source}"
                alone = ["run", "-q", "--isolated", "--no-project", "--python", sys.executable]
                session.run(uv, *alone, "--with", wanted, script, extra or "none", external=True)


@nox.session(allow_parallel=False)
def bench(session: nox.Session) -> None:
    """The benchmarks. Name sections after `--`; add `-P 3.13` for the newest JAX."""
    install(
        session, ".[examples,cloud,export,orbax]", "mlxtend", "safetensors", *S3_SERVER, treex=True
    )
    session.run("python", "benchmarks/run.py", *session.posargs, env=ENV)
    if not session.posargs:
        scripts = "save_memory", "fit_memory", "guard", "tuning", "remat", "precision"
        for script in (*scripts, "bucket", "accelerator"):
            session.run("python", f"benchmarks/{script}.py")


@nox.session(allow_parallel=False)
def bench_torch(session: nox.Session) -> None:
    """PyTorch modules, beside PyTorch's own loop and Hugging Face's Trainer."""
    install(session, ".", "transformers", "pip")
    session.run("python", "-m", "pip", "install", "-q", TORCH, "accelerate")
    session.run("python", "benchmarks/pytorch.py", *session.posargs, env=ENV)


@nox.session
def bench_text(session: nox.Session) -> None:
    """Text of different lengths, beside PyTorch with PEFT, the Trainer and a loop in JAX."""
    install(session, ".[flax]", "transformers", "pip")
    session.run("python", "-m", "pip", "install", "-q", TORCH, "accelerate", "peft")
    session.run("python", "benchmarks/text.py", *session.posargs, env=ENV)


@nox.session
def docs(session: nox.Session) -> None:
    """Rewrite docs/reference/api.md from the docstrings."""
    install(session, ".[haiku,equinox,sklearn]")
    session.run("python", "docs/make_api.py")
