"""Printed Flax source, and the reader of saved programs."""

import ast
import copy
import json
import runpy
import subprocess
import sys
from dataclasses import replace

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxvision as jv
from jaxvision.convert.printing import source
from jaxvision.ported.program import Call
from jaxvision.store import programs
from tests.convert.samples import error

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
pytestmark = pytest.mark.usefixtures("seeded")

from jaxvision.convert.tracing.porting import trace  # noqa: E402
from jaxvision.convert.tracing.probe import probe_for  # noqa: E402
from jaxvision.convert.tracing.verify import variables_of  # noqa: E402
from jaxvision.ported.model import Ported  # noqa: E402
from tests.convert.tracing import stand_ins, test_operators, test_porting  # noqa: E402

SWIN = {"img_size": 32, "patch_size": 2, "embed_dim": 8, "depths": (2, 2), "num_heads": (1, 2), "window_size": 4}
MODULES = {
    "unet": (stand_ins.UNet, (3, 8, 12)),
    "swin": (lambda: timm.create_model("swin_tiny_patch4_window7_224", **SWIN, num_classes=3), (3, 32, 32)),
    "shared weights": (test_porting.unusual, (3, 8, 8)),
    **{name: stand_ins.CLASSIFIERS[name] for name in ("padded resnet", "einops vit", "tutorial")},
    **{name: (lambda n=name: test_operators.build(n), test_operators.SHAPE) for name in test_operators.GROUPS},
    "weighted": (test_operators.Weighted, test_operators.SHAPE),
}


def traced(module, shape):
    """Without the proof, which other tests give."""
    found = trace(probe_for(module.eval(), torch.zeros(0, *shape), None, is_classifier=False))
    return jv.Classifier(Ported.of(found.program), variables_of(found.tensors))


@pytest.mark.parametrize("name", MODULES)
def test_printed_source_computes_what_the_module_does_and_passes_ruff(name, tmp_path):
    build, shape = MODULES[name]
    classifier = traced(build(), shape)
    model = programs.from_json(json.loads(json.dumps(programs.to_json(classifier.model.program))))
    assert model == classifier.model
    source.write_flax(classifier, tmp_path / "out")  # which compares both modes
    rules = "--isolated", "--no-cache", "--select", "E,F,W,B", "--line-length", "120"
    subprocess.run([sys.executable, "-m", "ruff", "check", *rules, tmp_path / "out"], check=True)


def test_the_command_prints_the_users_own_classes(cli, tmp_path, trained):
    module, images = trained(stand_ins.SmallResNet()).eval(), torch.randn(3, 3, 16, 16)
    torch.save(module.state_dict(), tmp_path / "a.pt")
    flags = "--to", "flax", "--module", f"{stand_ins.__file__}:SmallResNet", "--image-size", 16
    assert cli("convert", tmp_path / "a.pt", tmp_path / "out", *flags).returncode == 0
    text, script = (tmp_path / "out/model.py").read_text(), runpy.run_path(str(tmp_path / "out/model.py"))
    logits = jax.jit(script["Model"]().apply)(script["load_variables"](), test_porting.last(images))
    assert error(logits, module(images).detach()) < 1e-5
    tree = ast.parse(text).body
    assert [node.name for node in tree if isinstance(node, ast.ClassDef)] == ["Unit", "SmallResNet"]
    imported = [
        getattr(x, "module", None) or x.names[0].name for x in tree if isinstance(x, ast.Import | ast.ImportFrom)
    ]
    assert {name.partition(".")[0] for name in imported} == {"jax", "flax", "jaxvision"}
    assert "for i in range(2):" in text and "if self.has_skip:" in text and "out = " in text


def test_source_that_computes_something_else_is_not_written(tmp_path, monkeypatch):
    classifier = traced(stand_ins.SmallResNet(), (3, 16, 16))
    text, paths = source.print_source(classifier.model)
    monkeypatch.setattr(source, "print_source", lambda _: (text.replace("out + x", "out - x"), paths))
    with pytest.raises(jv.InputError, match="nothing was written"):
        source.write_flax(classifier, tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.fixture(scope="module")
def small():
    return traced(stand_ins.SmallResNet(), (3, 16, 16))


@settings(max_examples=15)
@given(st.sampled_from(['"""\nraise SystemExit #', "x = 1; y", "class", "Conv", "self", "relu", "{i}'\\"]) | st.text())
def test_names_stay_data(small, name):
    program = small.model.program
    steps = [
        replace(x, target=name, scope=tuple(Call(name + c.path, name, name) for c in x.scope)) for x in program.steps
    ]
    text, _ = source.print_source(Ported.of(replace(program, name=name, steps=tuple(steps))))
    kinds = {type(node) for node in ast.walk(ast.parse(text))}
    assert ast.Raise not in kinds and text.isascii() and text.count("import ") == 4


def _places(document):
    items = (
        document.items() if isinstance(document, dict) else enumerate(document) if isinstance(document, list) else ()
    )
    return [place for key, value in list(items) for place in ((document, key), *_places(value))]


WILD = st.sampled_from(
    [None, True, -1, 0, 8000, 2**31, 2**70, 1e300, "os.system", [], {}, [[[[[[1]]]]]], {"step": 9999}]
)


@settings(max_examples=60)
@given(st.integers(0, 10**6), WILD)
def test_a_damaged_program_is_refused_or_still_runs(small, place, value):
    document = copy.deepcopy(json.loads(json.dumps(programs.to_json(small.model.program))))
    for step in document["steps"]:
        step["scope"] = step["scope"][:1]
    holder, key = (places := _places(document))[place % len(places)]
    holder[key] = value
    try:
        model = programs.from_json(document)
    except jv.InputError as refusal:
        assert "Its program is damaged" in str(refusal)
    else:
        assert ast.parse(source.print_source(model)[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x["steps"][1].update(word="eval"), "only words that this release knows"),
        (lambda x: x["steps"][1]["options"].update(__class__=1), "only options of conv"),
        (lambda x: x["steps"].extend(x["steps"] * 600), "2 to 20,000 steps"),
        (lambda x: x["steps"][3].update(word="jnp.tile", args=[{"step": 2}, [1, 9999, 9999, 1]]), "the limit"),
        (lambda x: x["steps"][3].update(word="power", args=[10**9, 10**9]), "an array among"),
        (lambda x: x["steps"][3].update(word="jnp.unstack", args=[{"step": 2}], options={"axis": 9}), "damaged"),
    ],
)
def test_a_saved_program_names_only_the_vocabulary_and_is_bounded(small, tmp_path, change, cause):
    small.save(tmp_path / "saved")
    config = json.loads((path := tmp_path / "saved/config.json").read_text())
    assert config["format_version"] == 2
    change(config["program"])
    path.write_text(json.dumps(config))
    with pytest.raises(jv.InputError, match=cause):
        jv.load(tmp_path / "saved")
