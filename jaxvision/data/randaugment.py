"""RandAugment (Cubuk et al., 2020), with torchvision's fourteen operations and strengths. Nothing here is random."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxvision.data import colour, geometry
from jaxvision.data.geometry import Images

OPERATIONS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color", "Contrast"),
    *("Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize"),
)
STRONGEST = 30


def apply(images: Images, chosen: Int[Array, " batch"], signs: Float[Array, " batch"], magnitude: int) -> Images:
    """One operation for each image, by its place in `OPERATIONS`. Those that have a direction take it from `signs`."""
    share, (_, height, width, _) = magnitude / STRONGEST, images.shape

    def amount(name: str, most: float) -> Float[Array, " batch"]:
        return jnp.where(chosen == OPERATIONS.index(name), signs * share * most, 0).astype(images.dtype)

    # An operation that was not chosen has an amount of zero, so all the moves together are one warp.
    angle, shear_x, shear_y = jnp.deg2rad(amount("Rotate", 30)), amount("ShearX", 0.3), amount("ShearY", 0.3)
    right, down = (
        jnp.trunc(amount("TranslateX", 150 / 331 * width)),
        jnp.trunc(amount("TranslateY", 150 / 331 * height)),
    )
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    # Shears hold the top left corner still.
    rows = jnp.stack([cos, sin + shear_y, shear_y * width / 2 - down], 1)
    columns = jnp.stack([shear_x - sin, cos, shear_x * height / 2 - right], 1)
    planes = jnp.moveaxis(geometry.warp(images, rows, columns), -1, 0)

    planes = colour.adjust_brightness(planes, 1 + amount("Brightness", 0.9))
    planes = colour.adjust_saturation(planes, 1 + amount("Color", 0.9))
    planes = colour.adjust_contrast(planes, 1 + amount("Contrast", 0.9))
    planes = colour.adjust_sharpness(planes, 1 + amount("Sharpness", 0.9))
    others = {
        "Posterize": colour.posterize(planes, 8 - round(4 * share)),
        "Solarize": jnp.where(planes >= 1 - share, 1 - planes, planes),
        "AutoContrast": colour.autocontrast(planes),
        "Equalize": colour.equalize(planes),
    }
    for name, changed in others.items():
        planes = jnp.where((chosen == OPERATIONS.index(name))[None, :, None, None], changed, planes)
    return jnp.moveaxis(planes, 0, -1)
