"""What would be `jaxvision/convert/families/toy.py`."""

from jaxvision.convert.converter import Converter, Layout, Match
from jaxvision.convert.state_layers import shape_of
from tests.toy.model import Toy


class ToyConverter(Converter):
    family = Toy
    layouts = (Layout("torch_ref", "mix.weight"),)

    def table(self, model):
        return {"stem/conv": "stem.0.", "stem/norm": "stem.1.", "mix": "mix.", "head": "out."}

    def match(self, state, layout, hints):
        if layout is None:
            return None
        (width, in_channels, _, _), (hidden, _) = shape_of(state, "stem.0.weight", 4), shape_of(state, "mix.weight", 2)
        return Match(Toy, state, {"in_channels": in_channels, "width": width, "hidden": hidden}, layout.owner)
