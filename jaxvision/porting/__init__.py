"""Moving weights in and out: convert, then verify. PyTorch is imported only where a live module is involved."""

from jaxvision.porting.exporting import to_torch as to_torch
from jaxvision.porting.loading import from_torch as from_torch
from jaxvision.porting.loading import load as load
